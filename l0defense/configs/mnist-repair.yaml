# Soft Repair, with adversarial training through the layer.
output: runs/mnist-repair.safetensors
data:
  source: mnist
defence: {name: Repair, k: 80, t: 60, iterations: 3, soft: true}
classifier: small-cnn
recipe:
  epochs: 20
  learning_rate: 0.003
  noise: 24
  dither: 0.25
adversary:
  attack: sparse
  pixels: 24
  steps: 6
  share: 0.5
  decoys: true
