# The fast recipe, sized for a 24 GB GPU.
#   acc3d train era3d-24gb data.root=DATA
extends: era3d-fast
gradient_checkpointing: true
edge:
  discriminator_width: 256  # a sixth of the weights: at 640, the two heads and their optimizer state take 7.6 GB
