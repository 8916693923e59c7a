# The whole method, which is the default. Each other file here changes one factor, on any teacher:
#   acc3d train ablations/no-warmup model=TEACHER data.root=DATA
# They set no budget. pipelines/baselines.py applies them to a teacher's preset, at equal cost.
stages: [warmup, edge]
