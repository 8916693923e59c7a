# No adversarial term.
edge:
  adversarial_weight: 0
