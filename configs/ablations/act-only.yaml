# A baseline: ACT from the teacher's weights.
stages: [act]
