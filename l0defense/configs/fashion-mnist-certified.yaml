# Certified against changed pixels by interval bounds. See docs/interval-bounds.md.
output: runs/fashion-mnist-certified.safetensors
data:
  source: fashion-mnist
defence: {name: Quantize, levels: [0, 0.04, 0.34, 0.56, 0.94]}
classifier: templates
recipe:
  epochs: 11
  batch_size: 512
  learning_rate: 0.04
  weight_decay: 0
  flip: true
  warp: 0.25
adversary:
  attack: interval
  pixels: 13
  temperature: 8
  loss_exponent: 0.7
