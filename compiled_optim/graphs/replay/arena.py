"""One block of memory for all intermediate buffers, each of which lies there while it is needed."""

import bisect
import mmap
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.operations.script import Buffer, TensorRef

_ALIGNMENT = 256
# Below this, faulting the pages in again would cost more than they are worth.
_RELEASED_FROM = 2**22


class Arena:
    """`uses` lists, for each step in order, the operands that it reads or writes."""

    def __init__(self, uses: Sequence[Sequence[TensorRef]], device: torch.device) -> None:
        offsets, self.nbytes = _lay_out(uses)
        self._pages = None
        is_worth_releasing = device.type == "cpu" and self.nbytes >= _RELEASED_FROM
        if is_worth_releasing and hasattr(mmap, "MADV_DONTNEED"):
            self._pages = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE)
            block = torch.frombuffer(self._pages, dtype=torch.uint8)
        else:
            block = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        whole = modes.storage_of(block)
        self._storages = {
            each: whole[start : start + each.nbytes] for each, start in offsets.items()
        }

    def tensor(self, operand: TensorRef) -> Tensor:
        storage = operand.buffer.storage
        if storage is None:
            storage = self._storages[operand.buffer]
        return _view_of(storage, operand)

    def release(self) -> None:
        """Hand a CPU's pages back until the next replay. They hold nothing between two."""
        if self._pages is not None:
            self._pages.madvise(mmap.MADV_DONTNEED)


def _view_of(storage: torch.UntypedStorage, operand: TensorRef) -> Tensor:
    tensor = torch.empty(0, dtype=operand.dtype, device=operand.buffer.device)
    tensor.set_(storage, operand.offset, operand.shape, operand.strides)
    if operand.is_conj:
        tensor = tensor.conj()
    return modes.negated_view(tensor) if operand.is_neg else tensor


def _lay_out(uses: Sequence[Sequence[TensorRef]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer takes the smallest gap that it fits, from its first step to its last."""
    last = {operand.buffer: index for index, step in enumerate(uses) for operand in step}
    ending = defaultdict(list)
    for buffer, index in last.items():
        if buffer.storage is None:
            ending[index].append(buffer)
    offsets: dict[Buffer, int] = {}
    gaps = _Gaps()
    total = 0
    for index, step in enumerate(uses):
        for buffer in (operand.buffer for operand in step):
            if buffer.storage is None and buffer not in offsets:
                offsets[buffer] = gaps.take(_padded(buffer))
                total = max(total, offsets[buffer] + _padded(buffer))
        for buffer in ending[index]:
            gaps.give_back(offsets[buffer], offsets[buffer] + _padded(buffer))
    return offsets, total


def _padded(buffer: Buffer) -> int:
    return max(-(-buffer.nbytes // _ALIGNMENT), 1) * _ALIGNMENT


class _Gaps:
    """The free ranges of the block."""

    def __init__(self) -> None:
        # Starts and ends, in order. The last has no end.
        self._gaps = [(0, 2**62)]

    def take(self, size: int) -> int:
        fitting = (gap for gap in self._gaps if gap[1] - gap[0] >= size)
        start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
        index = self._gaps.index((start, end))
        if start + size < end:
            self._gaps[index] = (start + size, end)
        else:
            del self._gaps[index]
        return start

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
