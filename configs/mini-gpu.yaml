# The student of mini-teacher-gpu. `pipelines/rebuild-mini.sh --gpu` runs this.
extends: mini
model: runs/mini-teacher-gpu
precision: bf16
checkpoint_every: 250
validate_every: 250
data:
  root: runs/mini-data-gpu/train
  validation: runs/mini-data-gpu/validation
  in_memory: true
  held_out: 64
edge:
  steps: 1000
  batch_size: 32
