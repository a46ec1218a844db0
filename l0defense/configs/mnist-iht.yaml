# Bafna et al.'s pipeline: their CNN, trained on top-k compressed images, behind IHT.
output: runs/mnist-iht.safetensors
data:
  source: mnist
defence: {name: IHT, k: 40, t: 20}
classifier: paper-cnn
recipe:
  inputs: compressed
  epochs: 24
  shift: 1
