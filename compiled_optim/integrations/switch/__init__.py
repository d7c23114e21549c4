"""Turns the optimizers that other code builds into ours.

Importing this folder must not import torch: `compiled-optim run` would then do so twice.
"""

from .enabling import enable, paused

__all__ = ["enable", "paused"]
