"""What the host knows of each tensor's count of updates, which says when periodic work is due.

The counts are state on the device, where a skipped step leaves them alone. The host counts along
as if no step were skipped. That can only be too many, so it has to look at the real counts only
around a step in which work seems due, and never in the steps between.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.calls import CLOCK
from compiled_optim.devices import kind_of
from compiled_optim.engine.storage import memory
from compiled_optim.engine.storage.slot import Slot

When = Callable[[int], bool]


class Clock:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots, self._device = slots, slots[0].device
        self._may_skip = slots[0].program.may_skip
        self._view: Tensor | None = None
        self._counts: list[int] = []
        self._may_be_ahead = False
        # A copy of the real counts that is on its way to the host, and the event of its arrival.
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None

    def forget(self) -> None:
        self._counts = []
        self._copy = None
        self._view = None

    def coming(self, members: Sequence[int], whens: Sequence[When], ahead: int) -> list[int]:
        """The members' counts after `ahead` more updates. They are exact if any `when` holds."""
        is_free = self._device.type == "cpu" and not cuda.is_capturing(self._device)
        if is_free or not self._counts or self._is_in_doubt(members, whens, ahead):
            self._read()
        return [self._counts[place] + ahead for place in members]

    def count_step(self, members: Sequence[int]) -> None:
        """A step has been queued for these tensors."""
        if self._counts:
            for place in members:
                self._counts[place] += 1
        self._may_be_ahead, self._copy = self._may_skip, None

    def reached(self, members: Sequence[int], whens: Sequence[When]) -> dict[int, int]:
        """The new counts of the members that the last step has updated, if any `when` holds."""
        if not self._counts:
            self._read()
        hoped = {place: self._counts[place] for place in members}
        if self._is_in_doubt(members, whens, 0):
            self._read()
        return {place: count for place, count in hoped.items() if self._counts[place] == count}

    def look_ahead(self, members: Sequence[int], whens: Sequence[When]) -> None:
        """Send for the counts if the next step will need them. It then waits only for this one."""
        if kind_of(self._device).pins_memory and self._is_in_doubt(members, whens, 1):
            self._copy = self._start_copy()

    def _is_in_doubt(self, members: Sequence[int], whens: Sequence[When], ahead: int) -> bool:
        """Whether work seems due in that step, or was due in a last one that may not count."""
        if not (self._may_be_ahead and self._counts):
            return False
        counts = {self._counts[place] for place in members}
        steps = (counts | {count + ahead for count in counts}) - {0}
        return any(when(step) for when in whens for step in steps)

    def _stored(self) -> Tensor:
        if self._view is not None:
            return self._view
        ref = self._slots[0].program.state_ref(CLOCK)
        counts = [slot.buffers[ref] for slot in self._slots]
        self._view = memory.stacked(counts, ())
        return torch.stack(counts) if self._view is None else self._view

    def _start_copy(self) -> tuple[Tensor, torch.cuda.Event]:
        arrival = torch.cuda.Event()
        with private.undisturbed():
            copy = self._stored().to("cpu", non_blocking=True)
        arrival.record(torch.cuda.current_stream(self._device))
        return copy, arrival

    def _read(self) -> None:
        with cuda.outside_capture(self._device), private.undisturbed():
            if kind_of(self._device).pins_memory:
                counts, arrival = self._copy or self._start_copy()
                arrival.synchronize()
            else:
                counts = self._stored()
            self._counts = counts.tolist()
        self._may_be_ahead, self._copy = False, None
