# Adversarial training on eight levels per channel, for a GPU. It is untuned.
output: runs/cifar10-robust.safetensors
data:
  source: cifar10
defence: {name: Quantize, levels: 8}
classifier: wide-resnet
validation: 0.02
recipe:
  epochs: 120
  batch_size: 1024
  optimizer: muon
  learning_rate: 0.004
  weight_decay: 0.2
  label_smoothing: 0.1
  shift: 3
  flip: true
  cutout: 10
  mixed_precision: true
adversary:
  attack: sparse
  pixels: 40
  steps: 4
  share: 0.7
