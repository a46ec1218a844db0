# Bafna et al.'s pipeline: their CNN, trained on top-k compressed images, behind IHT.
output: runs/fashion-mnist-iht.safetensors
data:
  source: fashion-mnist
defence: {name: IHT, k: 35, t: 30}
classifier: paper-cnn
validation: 0.02
recipe:
  inputs: compressed
  epochs: 30
  shift: 1
  flip: true
  weight_decay: 0.05
  label_smoothing: 0.1
