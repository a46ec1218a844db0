# Soft Repair, with adversarial training through the layer.
output: runs/fashion-mnist-repair.safetensors
data:
  source: fashion-mnist
defence: {name: Repair, k: 35, t: 100, iterations: 3, soft: true}
classifier: small-cnn
recipe:
  epochs: 5
  learning_rate: 0.003
  flip: true
  noise: 24
adversary:
  attack: sparse
  pixels: 20
  steps: 6
  share: 0.5
