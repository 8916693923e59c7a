# A baseline: DMD2.
stages: [dmd2]
