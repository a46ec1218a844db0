# Certified against changed pixels by interval bounds. See docs/interval-bounds.md.
output: runs/mnist-certified.safetensors
data:
  source: mnist
# The thresholds lie midway between the levels: background, a stroke's rim, and its core.
defence: {name: Quantize, levels: [0, 0.04, 1]}
classifier: templates
recipe:
  epochs: 18
  batch_size: 512
  learning_rate: 0.04
  weight_decay: 0
  warp: 0.4
adversary:
  attack: interval
  pixels: 12
