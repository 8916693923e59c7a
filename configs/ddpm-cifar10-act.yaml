# ACT-Aug from the weights of google/ddpm-cifar10-32, at the cost and with the report of the ddpm-cifar10 preset:
#   acc3d train ddpm-cifar10-act data.root=IMAGES
# For plain ACT, add act.augment.enabled=false.
extends: ddpm-cifar10
stages: [act]
act:
  steps: 556
  augment:
    enabled: true
