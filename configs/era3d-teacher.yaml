# Fine-tune the published Era3D with its own training recipe. The step count and batch size are acc3d's choice:
#   acc3d train era3d-teacher data.root=DATA
model: era3d
stages: [teacher]
precision: bf16
gradient_checkpointing: true
checkpoint_every: 500
validate_every: 500
data:
  root: ???
teacher:
  steps: 10000
  batch_size: 1
  accumulate: 8
  optimizer: adamw
  learning_rate: 1e-4
  ramp_steps: 100
  decay_share: 0
  ema: 0.9999
  weighting: min_snr
  drop_condition: 0.05
  pose_weight: 1
