# Six grey levels, with adversarial training that searches them all.
output: runs/fashion-mnist-robust.safetensors
data:
  source: fashion-mnist
# The level just above black encodes the outline of a dark garment.
defence: {name: Quantize, levels: [0, 0.04, 0.22, 0.42, 0.62, 0.88]}
classifier: coarse-cnn
recipe:
  epochs: 64
  batch_size: 256
  optimizer: muon
  learning_rate: 0.003
  weight_decay: 0.2
  flip: true
  warp: 0.4
  haze: 0.1
  haze_share: 0.3
adversary:
  attack: sparse
  pixels: 27
  steps: 6
  share: 0.6
