"""A small transformer and its text, for trying the optimizers on real training."""
