# No guided distillation.
edge:
  distillation_weight: 0
