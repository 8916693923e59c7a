# Stage 2 alone.
stages: [edge]
