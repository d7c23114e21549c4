"""Decides, around each step or replay of an optimizer, which matrix work is due."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from compiled_optim._torch import cuda
from compiled_optim.engine.storage.hypers import Group

from .batch import Batch, Members


class PeriodicStep(NamedTuple):
    """The batches of one step that have periodic work, each with its tensors that it updates."""

    present: Mapping[Batch, Members]


def steps_in(lent: Sequence[object]) -> list[PeriodicStep]:
    """Those of a graph, from what it has been lent."""
    return [each for each in lent if type(each) is PeriodicStep]


def can_replay(batches: Sequence[Batch], lent: Sequence[object] | None, count: int) -> bool:
    """Whether a graph would leave out no work but what follows its last step."""
    # A new graph is taken to update what the last step did, or else everything.
    has_stepped = any(batch.present for batch in batches)
    periodic = (batch for batch in batches if batch.is_periodic)
    like_last = PeriodicStep({b: b.present if has_stepped else b.everyone for b in periodic})
    steps = [like_last] * count if lent is None else steps_in(lent)
    done, last = Counter[Batch](), Counter(batch for step in steps for batch in step.present)
    for batch, members in (item for step in steps for item in step.present.items()):
        done[batch] += 1
        inside = batch.find_due(members, done[batch], between_steps=False)
        if any(batch.calls[number].when for number in inside):
            return False
        if done[batch] < last[batch] and batch.find_due(members, done[batch], between_steps=True):
            return False
    return True


class MatrixWork:
    """The ranks of `process_group`, if there is one, share the work."""

    def __init__(self, process_group: Any) -> None:
        self._sharers = process_group if process_group and process_group.size() > 1 else None

    @contextmanager
    def step(
        self, batches: Mapping[Batch, bytes], groups: Sequence[Group], lent: list[object] | None
    ) -> Iterator[None]:
        """Surrounds the stages. `lent` is what a graph of this package will hold, if any."""
        is_capturing = any(cuda.is_capturing(batch.device) for batch in batches)
        if is_capturing and lent is None and any(batch.is_periodic for batch in batches):
            raise RuntimeError(
                "this optimizer does some work only every few steps, which a graph of your "
                "own would leave out: use compiled_optim.capture_step or graphed"
            )
        for batch, statuses in batches.items():
            batch.follow_group(groups)
            batch.sharers = self._sharers
            batch.due = batch.find_due(batch.select(statuses), 1, between_steps=False)
        step = PeriodicStep({batch: batch.present for batch in batches if batch.is_periodic})
        if is_capturing and lent is not None and step.present:
            if not can_replay([], [step], 1):
                raise RuntimeError("this step has periodic work, and so cannot be captured")
            lent.append(step)
        try:
            yield
        except BaseException:
            for batch in batches:  # only some of them may have been updated
                batch.forget_counts()
            raise
        if not is_capturing:
            self.finish([step])

    def finish(self, steps: Sequence[PeriodicStep]) -> None:
        """These have been written, be it by a replay: count them, and do the work that follows."""
        last: dict[Batch, Members] = {}
        for step in steps:
            for batch, members in step.present.items():
                batch.count_step(members)
            last.update(step.present)
        # `can_replay` has seen to it that no work follows any earlier step of a graph.
        for batch, members in last.items():
            batch.after_step(members)
