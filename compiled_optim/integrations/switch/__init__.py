"""The switch: while it is on, the optimizers that other code builds take our steps.

Importing this folder must not import torch, because `compiled-optim run` imports it before it
starts the script's own process.
"""

from .enabling import enable
from .status import paused

__all__ = ["enable", "paused"]
