"""Runs a rule's matrix functions: in batches, spread over ranks, and when they are due."""

from .batch import Batch
from .scratch import batch_key, batch_length, lend_scratch
from .work import MatrixWork, can_replay, steps_in

__all__ = [
    "Batch",
    "MatrixWork",
    "batch_key",
    "batch_length",
    "can_replay",
    "lend_scratch",
    "steps_in",
]
