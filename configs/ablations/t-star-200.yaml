# A narrower edge.
edge:
  t_star: 200
