# Stage 1 alone.
stages: [warmup]
