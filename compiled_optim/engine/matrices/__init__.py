"""Runs a rule's matrix functions: in batches, spread over ranks, and when they are due."""

from .batch import Batch
from .scratch import batch_key, batch_length, share_scratch
from .work import PeriodicStep, around_step, can_replay, expected_step, finish_steps

__all__ = [
    "Batch",
    "PeriodicStep",
    "around_step",
    "batch_key",
    "batch_length",
    "can_replay",
    "expected_step",
    "finish_steps",
    "share_scratch",
]
