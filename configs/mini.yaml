# The bundled student: the edge stage alone, on its teacher's own data. Selected on the validation scans.
model: mini-teacher
stages: [edge]
student_temperature: 0.8
data:
  root: runs/mini-data-96/train
  validation: runs/mini-data-96/validation
  held_out: 16
edge:
  steps: 300
  learning_rate: 8e-5
  ema: 0.97
  t_star: 700
  pair: shared_noise
  distillation_weight: 0
  judge_second_step: 0.85
