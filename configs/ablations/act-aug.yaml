# A baseline: ACT-Aug from the teacher's weights. It needs a teacher of single RGB images.
stages: [act]
act:
  augment:
    enabled: true
