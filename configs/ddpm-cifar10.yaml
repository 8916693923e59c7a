# Acc3D on the published google/ddpm-cifar10-32, with a report of KID and recall on 1,000 held-out images:
#   acc3d train ddpm-cifar10 data.root=IMAGES
# IMAGES has 2,200 or more CIFAR-10 images, stored losslessly. docs/image-models.md gives the cost and the reasons.
model: ddpm-cifar10
validate_every: 150
data:
  root: ???
  held_out: 1096
  selection: 96
  max_held_out_fraction: 0.5
warmup:
  steps: 120
  pairs: 768
edge:
  steps: 300
  ema: 0.95
  pair: shared_noise
  max_gap: 200
  consistency_every: 4
  consistency_weight: 0.5
  anchor_weight: 0
  distillation_weight: 0.25
  adversarial_weight: 0.5
  reuse_noise: false
  judge_second_step: 0.5
  discriminator_head: patch
  discriminator_width: 128
  discriminator_noise: [0, 120]
report:
  features: [resnet50, dinov2]
  teacher_steps: [2, 6, 20]
  # KID selects the teacher's timesteps. The student has one candidate, so neither feature space influences it.
  select_by: resnet50
  second_timesteps: [300]
