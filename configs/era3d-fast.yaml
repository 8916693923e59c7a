# The paper's four terms for half the FLOPs, on a GPU with enough memory for the activations (80 GB).
#   acc3d train era3d-fast data.root=DATA
extends: era3d
gradient_checkpointing: false
edge:
  pair: shared_noise  # as in the authors' code: no guided pass of the teacher
  consistency_every: 2
