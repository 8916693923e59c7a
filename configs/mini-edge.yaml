# The edge stage alone, with no guided distillation: the recipe that suits the bundled teacher, on generated shapes.
#   acc3d train mini-edge
model: mini-teacher
stages: [edge]
edge:
  steps: 180
  t_star: 600
  pair: shared_noise
  distillation_weight: 0
  judge_second_step: 0.5
