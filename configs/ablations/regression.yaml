# One step regressed onto the ground truth views.
stages: [warmup]
warmup:
  target: truth
