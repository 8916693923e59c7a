# A larger teacher, for a GPU. `pipelines/rebuild-mini.sh --gpu` renders its data and runs this.
extends: mini-teacher
precision: bf16
checkpoint_every: 1000
validate_every: 5000
network:
  widths: [64, 96, 96]
data:
  root: runs/mini-data-gpu/train
  validation: runs/mini-data-gpu/validation
  in_memory: true  # 0.4 MB per view set
teacher:
  steps: 9000
  batch_size: 128
  compile: true
  learning_rate: 2.5e-3
  ramp_steps: 50
