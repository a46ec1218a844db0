# ResNet-32, trained on compressed images, behind CAD with rules fitted to the data.
output: runs/cifar10-cad.safetensors
data:
  source: cifar10
defence: {name: CAD, k: 300, pixels: 35, linf: 0.0314}
classifier: resnet32
validation: 0.02
recipe:
  inputs: compressed
  epochs: 50
  batch_size: 128
  optimizer: muon
  learning_rate: 0.006
  weight_decay: 0.1
  shift: 2
  flip: true
