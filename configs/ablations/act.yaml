# ACT instead of the edge stage: consistency over a growing grid of all timesteps, and discriminators.
stages: [warmup, act]
