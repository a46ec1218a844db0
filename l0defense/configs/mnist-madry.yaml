# Madry et al.'s baseline: no defence layer, and training against L-infinity PGD.
# They train a larger network against 40 steps. This run takes minutes on a CPU.
output: runs/mnist-madry.safetensors
data:
  source: mnist
defence: {name: none}
classifier: small-cnn
recipe:
  epochs: 5
  batch_size: 256
  optimizer: muon
  learning_rate: 0.005
adversary:
  attack: pgd
  epsilon: 0.3
  steps: 6
  share: 1
