"""Decides, around each step or replay of an optimizer, which matrix work is due and who does it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._torch import cuda, parallel, replication
from ..storage.hypers import Group
from .batch import Batch, Members
from .replicas import Meetings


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
    def __init__(self) -> None:
        self._meetings = Meetings()
        # A replay attends no meeting, and only our graphs are replayed by all ranks alike.
        self._has_users_graph = False

    @contextmanager
    def step(
        self, batches: Mapping[Batch, bytes], groups: Sequence[Group], lent: list[object] | None
    ) -> Iterator[None]:
        """Surrounds the stages. `lent` is what a graph of this package will hold, if any."""
        is_capturing = any(cuda.is_capturing(batch.device) for batch in batches)
        self._has_users_graph |= is_capturing and lent is None
        for batch, statuses in batches.items():
            batch.follow_group(groups)
            batch.due = batch.find_due(batch.select(statuses), 1, between_steps=False)
        step = PeriodicStep({batch: batch.present for batch in batches if batch.is_periodic})
        if is_capturing and step.present:
            if lent is None:
                raise RuntimeError(
                    "this optimizer does some work only every few steps, which a graph of your "
                    "own would leave out: use compiled_optim.capture_step or graphed"
                )
            if not can_replay([], [step], 1):
                raise RuntimeError("this step has periodic work, and so cannot be captured")
            lent.append(step)
        self._divide([*batches], may_share=not self._has_users_graph)
        yield
        if not is_capturing:
            self.finish([step])

    def finish(self, steps: Sequence[PeriodicStep]) -> None:
        """These have been written, be it by a replay: count them, and do the work that follows."""
        for (present,) in steps:
            for batch, members in present.items():
                batch.count_step(members)
                batch.due = batch.find_due(members, 0, between_steps=True)
            self._divide([*present], may_share=True)
            for batch in present:
                for number in batch.due:
                    batch.run(number)

    def _divide(self, batches: Sequence[Batch], may_share: bool) -> None:
        """Name the ranks that share each batch's due work, if they all come to it."""
        for batch in batches:
            batch.sharers = None
        if not may_share or self._meetings.are_over or not parallel.is_initialized():
            return
        wanted = [
            (batch, number, [batch.slots[place].param for place in members])
            for batch in batches
            for number, members in batch.due.items()
            if batch.calls[number].is_shared and not batch.is_distributed
        ]
        held = [param for *_, params in wanted for param in params]
        if not held or (replicas := replication.replicas_of(held)) is None:
            return
        work: dict[Batch, list[Any]] = {}
        for batch, number, params in wanted:
            work.setdefault(batch, []).extend([number, params[0].shape])
            work[batch] += map(replicas.place_of, params)
        work = {batch: own for batch, own in work.items() if None not in own}
        if work and self._meetings.all_come(replicas, [*work.values()]):
            for batch in work:
                batch.sharers = replicas.group
