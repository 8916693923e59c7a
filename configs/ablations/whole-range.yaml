# Consistency over all timesteps.
edge:
  t_star: 999
