# A pretrained backbone, fine-tuned on the views of your own photos and certified against changed pixels.
# Set data.source. adversary.pixels is the pixel budget, which determines defence.stride and defence.size.
output: runs/photos-certified.safetensors
data:
  size: [224, 224]
  channels: 3
defence: {name: PartitionVote}
classifier: timm:vit_small_patch14_dinov2.lvd142m
validation: 0.1
recipe:
  epochs: 4
  batch_size: 16
  learning_rate: 0.000008
  head_learning_rate: 0.0005
  weight_decay: 0.05
  label_smoothing: 0.1
  flip: true
  zoom: 0.4
  early_stopping: 4
adversary:
  attack: vote
  pixels: 20
