"""Sends a step's small tables to a GPU, with no wait and little work for the host.

Each upload goes through pinned memory that no earlier one has used, since those may still be
queued. Asking torch for it each time would cost more than the rest of a step. So it is taken in
blocks of many rows. A used-up block goes back to torch, which reuses it when its copies have run.
"""

import ctypes

import torch
from torch import Tensor

_BLOCK_BYTES = 2**18
_MOST_ROWS = 128
_MOST_LENGTHS = 32
# The unused rows, by their length. No optimizer owns them: the collector could then free a block
# during a capture, and torch would record the block's event in the graph.
_rows: dict[int, list[tuple[Tensor, memoryview]]] = {}


class StagingBuffer:
    """Device memory, and what is still to be written there. Neighbours go in one upload."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory.view(torch.uint8)
        # The new contents of each part, by the byte at which it starts.
        self.pending: dict[int, bytes] = {}
        self._views: dict[tuple[int, int], Tensor] = {}

    def write(self, start: int, data: bytes) -> None:
        """The device gets it with the next `flush`."""
        self.pending[start] = data

    def flush(self) -> None:
        """Parts that do not meet go apart: another stream may be using what lies between them."""
        start, run = 0, bytearray()
        for place, data in sorted(self.pending.items()):
            if place != start + len(run):
                self._upload(start, run)
                start, run = place, bytearray()
            run += data
        self._upload(start, run)
        self.pending.clear()

    def _upload(self, start: int, data: bytearray) -> None:
        if not data:
            return
        if (view := self._views.get((start, len(data)))) is None:
            view = self._views[start, len(data)] = self.memory[start : start + len(data)].data
        overwrite(view, data)


def overwrite(target: Tensor, data: bytearray) -> None:
    """Copy into memory that kernels already know. `target` has the dtype uint8."""
    if not target.is_cuda:
        target.copy_(torch.frombuffer(data, dtype=torch.uint8))
        return
    try:
        row, contents = _rows[len(data)].pop()
    except LookupError:
        row, contents = _take_block(len(data))
    contents[:] = data
    target.copy_(row, True)


def _take_block(length: int) -> tuple[Tensor, memoryview]:
    """Return one of its rows, and keep the others."""
    count = max(1, min(_MOST_ROWS, _BLOCK_BYTES // length))
    with torch.inference_mode():  # autograd then keeps no record of each row
        block = torch.empty(count, length, dtype=torch.uint8, device="cpu", pin_memory=True)
        rows = block.unbind()
    whole = memoryview((ctypes.c_ubyte * block.nbytes).from_address(block.data_ptr())).cast("B")
    contents = [whole[start : start + length] for start in range(0, block.nbytes, length)]
    first, *others = zip(rows, contents, strict=True)
    if len(_rows) >= _MOST_LENGTHS:
        _rows.clear()
    _rows[length] = others
    return first
