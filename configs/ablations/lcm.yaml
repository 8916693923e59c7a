# A baseline: LCM's consistency distillation.
stages: [lcm]
