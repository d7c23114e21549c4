"""Lets the ranks of DDP, which hold equal tensors, each run a matrix function on a part.

A collective would hang wherever a rank takes no step, or another one. So the ranks first meet in
the process group's key-value store, where waiting can end, and one decision holds for them all.
"""

import hashlib
import warnings
import weakref
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._torch.replication import Replicas
from ..compiler.calls import MatrixCall
from .invoke import Tensors, invoke

PATIENCE = timedelta(seconds=5)
# One rank may be late once, as when it builds kernels.
_ATTEMPTS = 2
_SHARE, _LATE, _NEVER = "share", "late", "never"
# For each process group, how often its ranks have met about each piece of work.
_rounds: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


class Meetings:
    """One optimizer's. They end for good once the ranks' state may differ, or one stays away."""

    def __init__(self) -> None:
        self._attempts = _ATTEMPTS

    @property
    def are_over(self) -> bool:
        return not self._attempts

    def all_come(self, replicas: Replicas, work: object) -> bool:
        """Whether every rank is about to do `work`, on the same gradients."""
        store, rounds = replicas.store, _rounds.setdefault(replicas.group, Counter())
        topic = f"compiled_optim/work/{hashlib.sha256(repr(work).encode()).hexdigest()[:24]}"
        rounds[topic] += 1
        key = f"{topic}/{rounds[topic]}"
        if not replicas.are_in_step:
            store.compare_set(key, "", _NEVER)
            self._attempts = 0
            return False
        is_last = store.add(f"{key}/present", 1) == replicas.group.size()
        if not is_last:
            with suppress(RuntimeError):  # the time is up
                store.wait([key], PATIENCE)
        decision = store.compare_set(key, "", _SHARE if is_last else _LATE).decode()
        for suffix in ("", "/present") if is_last else ():
            store.delete_key(f"{topic}/{rounds[topic] - 1}{suffix}")
        self._attempts = {_SHARE: _ATTEMPTS, _LATE: self._attempts - 1, _NEVER: 0}[decision]
        if decision == _LATE and self.are_over:
            warnings.warn(
                "the ranks of DistributedDataParallel do not take the same optimizer steps, so "
                "from now on this one does all matrix work itself",
                stacklevel=1,
            )
        return decision == _SHARE


def invoke_in_parts(group: Any, call: MatrixCall, tensors: Tensors) -> None:
    """Every rank ends with the same bits, since each result is computed once."""
    count, ranks = len(tensors[call.outputs[0]]), group.size()
    if count < 2:
        return invoke(call, tensors)
    each = -(-count // ranks)
    own = slice(group.rank() * each, (group.rank() + 1) * each)
    invoke(call, {ref: tensor[own] for ref, tensor in tensors.items()})
    for target in map(tensors.__getitem__, call.outputs):
        sent = target.new_zeros(each, *target.shape[1:])
        sent[: len(target[own])] = target[own]
        received = target.new_empty(ranks, *sent.shape)
        dist.all_gather(list(received), sent, group=group)
        target.copy_(received.flatten(0, 1)[:count])
