# Gupta et al.'s CIFAR-10 experiment with their own constants (section V-B), on the whole training set.
output: runs/cifar10-cad-paper.safetensors
data:
  source: cifar10
defence:
  name: CAD
  k: 300
  constants:
    clean_l2: 7
    linf_peak: 2.8
    clean_peak: 1.4
    l0_count: 35
    mahalanobis: [3.3, 3, 3.2]
    exploration: 0.45
    sharpness: 1.0
    reward: 5
    l2_size: 0.5
    l0_size: 0.05
    linf_size: 0.05
classifier: resnet32
recipe:
  inputs: compressed
  epochs: 50
  batch_size: 128
  shift: 4
  flip: true
