# Five grey levels, with adversarial training that searches them all.
output: runs/mnist-robust.safetensors
data:
  source: mnist
# Closely spaced levels at both ends encode the faint edge and the saturated core of a stroke separately.
defence: {name: Quantize, levels: [0, 0.02, 0.4, 0.93, 1]}
classifier: fine-cnn
recipe:
  epochs: 36
  batch_size: 512
  optimizer: muon
  learning_rate: 0.005
  weight_decay: 0.12
  warp: 0.6
  haze: 0.15
  haze_share: 0.3
adversary:
  attack: sparse
  pixels: 24
  steps: 6
  share: 0.85
