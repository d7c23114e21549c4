"""Decides, around each step or replay of an optimizer, which matrix work is due."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from compiled_optim._torch import cuda

from .batch import Batch, Members

# The batches of one step that have periodic work, each with those of its tensors that it updates.
PeriodicStep = Mapping[Batch, Members]


def expected_step(batches: Sequence[Batch]) -> PeriodicStep:
    """A new graph is taken to update what the last step did, or else everything."""
    has_stepped = any(batch.present for batch in batches)
    return {
        batch: batch.present if has_stepped else batch.everyone
        for batch in batches
        if batch.is_periodic
    }


def can_replay(steps: Sequence[PeriodicStep]) -> bool:
    """Whether a graph of these steps would leave out no work but what follows its last one."""
    total = Counter(batch for step in steps for batch in step)
    done: Counter[Batch] = Counter()
    for step in steps:
        for batch, members in step.items():
            done[batch] += 1
            within = batch.find_due(members, done[batch], between_steps=False)
            if any(batch.calls[number].when for number in within):
                return False
            is_last = done[batch] == total[batch]
            if not is_last and batch.find_due(members, done[batch], between_steps=True):
                return False
    return True


@contextmanager
def around_step(
    statuses: Mapping[Batch, bytes], process_group: Any, captured: list[PeriodicStep] | None
) -> Iterator[None]:
    """Surrounds the stages of a step.

    The ranks of `process_group`, if there is one, share the work. `captured` has the earlier steps
    of the graph that this package is capturing, if there is one, and gets this one.
    """
    is_capturing = any(cuda.is_capturing(batch.device) for batch in statuses)
    if is_capturing and captured is None and any(batch.is_periodic for batch in statuses):
        raise RuntimeError(
            "this optimizer does some work only every few steps, which a graph of your "
            "own would leave out: use compiled_optim.capture_step or graphed"
        )
    for batch, own in statuses.items():
        batch.open_step(own, process_group)
    step = {batch: batch.present for batch in statuses if batch.is_periodic}
    if is_capturing and captured is not None and step:
        if not can_replay([step]):
            raise RuntimeError("this step has periodic work, and so cannot be captured")
        captured.append(step)
    try:
        yield
    except BaseException:
        for batch in statuses:  # only some of them may have been updated
            batch.forget_counts()
        raise
    if not is_capturing:
        finish_steps([step])


def finish_steps(steps: Sequence[PeriodicStep]) -> None:
    """These have been written, be it by a replay: count them, and do the work that follows."""
    last: dict[Batch, Members] = {}
    for step in steps:
        for batch, members in step.items():
            batch.count_step(members)
        last.update(step)
    # `can_replay` has seen to it that no work follows any earlier step of a graph.
    for batch, members in last.items():
        batch.after_step(members)
