# ACT-Aug on CIFAR-10, as published. For plain ACT, add augment.enabled=false.
checkpoint_every: 5000
validate_every: 5000
generator:
  size: 32
  widths: [128, 128, 256, 256]
  attention: [1]
  layers: 2
  head_width: 8
  groups: 32
  scale_shift: false
discriminator:
  optimizer: radam
  layers: 3
augment:
  enabled: true
  tau: 0.55
  step: 0.05
act:
  steps: 300000
  batch_size: 80
  optimizer: radam
  learning_rate: 1e-4
  discriminator_rate: 1e-4
  ramp_steps: 1
  decay_share: 0
  max_grad_norm: 0
  ema: 0
  distance: lpips
  gap_power: 0
  penalty_weight: 10
  mu0: 0.9
  s1: 150
  w_mid: 0.3
  w: 0.3
