# ACT on LSUN Cat at 256 px, as published: a batch of 320 on eight GPUs.
extends: imagenet64
generator:
  size: 256
  classes: 0
  widths: [128, 128, 256, 256, 512, 512]
  attention: [4]
act:
  steps: 165000
  batch_size: 40
  learning_rate: 1e-5
  discriminator_rate: 1e-5
  s1: 150
  w_mid: 0.1
