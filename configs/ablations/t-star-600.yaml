# A wider edge.
edge:
  t_star: 600
