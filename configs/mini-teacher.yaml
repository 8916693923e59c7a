# A teacher like the bundled one, from scratch. pipelines/rebuild-mini.sh renders its data and runs this.
model: new
stages: [teacher]
checkpoint_every: 250
validate_every: 1000
network:
  size: 96
  patch_size: 6
  latent_channels: 32
data:
  root: runs/mini-data-96/train
  validation: runs/mini-data-96/validation
teacher:
  steps: 11000
  batch_size: 8
  optimizer: muon
  learning_rate: 1.5e-3
  ramp_steps: 30
  decay_share: 0.7
  timestep_power: 0.5
  drop_condition: 0.02
  weight_decay: 0.03
  ema: 0.995
  weighting: inverse_variance
