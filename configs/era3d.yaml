# The Acc3D paper's recipe on the published Era3D. It needs a large GPU, and data from `acc3d render`:
#   acc3d train era3d data.root=DATA
model: era3d
stages: [warmup, edge]
precision: bf16
gradient_checkpointing: true
checkpoint_every: 250
validate_every: 250
data:
  root: ???
  held_out: 32
lora:
  rank: 64
  alpha: 8
warmup:  # the paper gives its step count and the teacher's steps; the optimizer is that of the edge stage
  steps: 6000
  teacher_steps: 6
  pairs: 12000
  batch_size: 1
  accumulate: 8
  optimizer: adamw
  learning_rate: 5e-6
  decay_share: 0
  weight_decay: 1e-3
edge:
  steps: 5000
  batch_size: 1
  accumulate: 8
  optimizer: adamw
  learning_rate: 5e-6
  decay_share: 0
  weight_decay: 1e-3
  t_star: 400
  max_gap: 49
  pair: teacher  # as in the paper's analysis; the authors' code has shared_noise
  target_ema: 0
  reuse_noise: true  # as in the authors' code
  consistency_weight: 1
  anchor_weight: 1
  distillation_weight: 1
  adversarial_weight: 1
  judge_second_step: 0
  discriminator_rate: 5e-6
  discriminator_every: 5
  discriminator_noise: [10, 49]
