# Certified against changed pixels by a vote over 121 lattices. See docs/interval-bounds.md.
output: runs/cifar10-certified.safetensors
data:
  source: cifar10
defence: {name: PartitionVote, stride: 11, size: 6}
classifier: mlp
recipe:
  epochs: 48
  batch_size: 2048
  optimizer: muon
  learning_rate: 0.008
  weight_decay: 0.03
  flip: true
adversary:
  attack: vote
  pixels: 14
