# The forward passes of the era3d preset.
edge:
  pair: teacher
  consistency_every: 1
  judge_second_step: 0
  discriminator_every: 5
