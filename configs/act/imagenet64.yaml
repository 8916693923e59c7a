# ACT on class-conditional ImageNet at 64 px, as published: a batch of 320 on four GPUs.
extends: cifar10
precision: bf16
generator:
  size: 64
  classes: 1000
  widths: [128, 256, 256, 512, 512]
  attention: [2]
  head_width: 16
discriminator:
  final_norm: false
augment:
  enabled: false
act:
  steps: 400000
  batch_size: 80
  learning_rate: 5e-5
  discriminator_rate: 5e-5
  mu0: 0.95
  s1: 200
  w_mid: 0.2
  w: 0.6
