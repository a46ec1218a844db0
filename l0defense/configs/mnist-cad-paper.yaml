# Gupta et al.'s MNIST experiment with their own constants and training set size (section V-B).
output: runs/mnist-cad-paper.safetensors
data:
  source: mnist
limit: 7000
defence:
  name: CAD
  k: 80
  constants:
    clean_l2: 8        # alpha
    linf_peak: 5       # beta
    clean_peak: 1.8    # m
    l0_count: 15       # tau
    mahalanobis: 65    # theta
    exploration: 0.07  # gamma
    sharpness: 1.01    # sigma
    reward: 1.25       # lambda
    l2_size: 0.3       # eta
    l0_size: 0.15      # eta'
    linf_size: 0.04    # eta''
classifier: cad-cnn
recipe:
  inputs: compressed
  epochs: 15
  batch_size: 128
  optimizer: rmsprop
  learning_rate: 0.001
  weight_decay: 0
