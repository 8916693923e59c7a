# One discriminator for color and normals.
edge:
  shared_discriminator: true
