# The forward passes of the era3d-fast preset.
edge:
  pair: shared_noise
  consistency_every: 2
  judge_second_step: 0
  discriminator_every: 5
