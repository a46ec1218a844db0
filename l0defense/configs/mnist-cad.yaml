# A classifier trained on compressed images, behind CAD with rules fitted to the data.
# Muon makes it sensitive to the frequencies that CAD discards, so CAD removes most of an attack on it: see docs/cad.md.
output: runs/mnist-cad.safetensors
data:
  source: mnist
defence: {name: CAD, k: 80, pixels: 20, linf: 0.3}
classifier: paper-cnn
recipe:
  inputs: compressed
  epochs: 10
  batch_size: 256
  optimizer: muon
  learning_rate: 0.006
  shift: 1
  warp: 0.6
