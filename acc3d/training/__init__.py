"""The training loop, and the checkpoints, data, logging and validation around it."""
