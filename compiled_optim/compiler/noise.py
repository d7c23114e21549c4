"""The noise of random rounding: a hash of a step's inputs, so no generator has to be saved.

A count of steps alone will not do for weights. It starts over in a new optimizer, some rules have
none to save, and ranks that took unequal numbers of steps would disagree. So the hash also covers
a fingerprint of the tensor's weights and of its gradient. Those can come round again while the
weights stand still, which `History` notices and counts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .lowering import Stage
from .operands import POSITION, Role
from .precision import bits_of

# A fingerprint reads runs of this many elements: all of the first few, and then one of every few.
RUN, FIRST_RUNS, RUNS_APART = 1024, 16, 64
# The kind of the sum that takes a fingerprint. Each shard has its own.
SAMPLE = "sample"
# The steps for which a history always keeps its first landmark.
_FIRST_LANDMARK_STEPS = 16


class History(NamedTuple):
    """What a tensor has met since its weights last moved."""

    # The fingerprint of those weights, and the number of steps since.
    weights: Tensor
    steps: Tensor
    # The other inputs of one of those steps, and how often inputs have come round again.
    landmark: Tensor
    repeats: Tensor

    def after(self, weights: Tensor, inputs: Tensor) -> "History":
        """Brent's search for cycles (BIT 20, 1980): the landmark moves up at each power of two."""
        has_moved = weights != self.weights
        is_repeat = inputs == self.landmark
        steps = torch.where(has_moved, 0, self.steps + 1)
        is_due = (steps >= _FIRST_LANDMARK_STEPS) & ((steps & (steps - 1)) == 0)
        landmark = torch.where(has_moved | is_due, inputs, self.landmark)
        repeats = torch.where(has_moved, 0, self.repeats + is_repeat.int())
        return History(weights, steps, landmark, repeats)


# The names under which a program reads a history. They are no keys of `optimizer.state`.
HISTORY_KEYS = tuple(f"rounding.{field}" for field in History._fields)


def fingerprint_terms(values: Tensor, position: Tensor) -> Tensor:
    """Small whole numbers, whose sum float32 gets exactly in any order."""
    beyond_first = position - FIRST_RUNS * RUN
    is_sampled = (beyond_first & (RUNS_APART * RUN - 1)) < RUN
    terms = (rounding_bits(bits_of(values), position) >> 3) - 2**12
    return torch.where((beyond_first < 0) | is_sampled, terms, 0).float()


def is_sample(stage: Stage) -> bool:
    """Whether all that the stage does is take fingerprints."""
    kinds = {ref.name[0] if ref.role is Role.SUM else None for ref, _ in stage.outputs}
    return kinds == {SAMPLE} and POSITION in dict(stage.inputs)


def sampled_runs(elements: int) -> int:
    """The number of runs that a fingerprint reads of a tensor."""
    runs = -(-elements // RUN)
    return runs if runs <= FIRST_RUNS else FIRST_RUNS + -(-(runs - FIRST_RUNS) // RUNS_APART)


def key_of(first: Tensor, *others: Tensor | int) -> Tensor:
    """An int32 hash of whole numbers."""
    key = first.long() & 0x7FFFFFFF
    for part in others:
        whole = part if isinstance(part, int) else part.long()
        key = (key * 1_000_000_007 + whole) & 0x7FFFFFFF
    return _mix(key.int())


def random_bits(key: Tensor, position: Tensor) -> Tensor:
    """An int32 for each position, all of whose bits are random."""
    return _mix(key + position * (0x9E3779B1 - 2**32))


def rounding_bits(key: Tensor, position: Tensor) -> Tensor:
    """16 random bits for an element. Its buffers share them, and each is still exact on average."""
    # Every element pays for this, and a product's upper half needs no further mixing.
    bits = (position + key) * (0x9E3779B1 - 2**32)
    return (((bits ^ (bits >> 15)) * (0x846CA68B - 2**32)) >> 16) & 0xFFFF


def _mix(bits: Tensor) -> Tensor:
    """The 32-bit finaliser of Austin Appleby's MurmurHash3, on signed integers."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)
