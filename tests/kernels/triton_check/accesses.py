"""Checks the loads and stores of one launch."""

import gc

import numpy as np
import torch

from compiled_optim.engine.storage import memory

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Fault(AssertionError):
    """A launch that would fail on a GPU, or give results that cannot be relied on."""


def live_extents():
    """The first byte and the end of every tensor, sorted, with those that overlap joined.

    A flat buffer counts only where a tensor has been cut from it, so its padding is outside.
    """
    tensors = [item for item in gc.get_objects() if type(item) in _PLAIN and item.is_cpu]
    tensors = [t for t in tensors if t.layout == torch.strided and t.numel()]
    buffers = {id(memory._buffer_of(t)) for t in tensors if memory._buffer_of(t) is not t}
    extents = [[0, 0]]
    for start, end in sorted(_extent(tensor) for tensor in tensors if id(tensor) not in buffers):
        if start < extents[-1][1]:
            extents[-1][1] = max(end, extents[-1][1])
        else:
            extents.append([start, end])
    return np.array(extents, dtype=np.uint64).T


def _extent(tensor):
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class Accesses:
    def __init__(self, name):
        self._name = name
        self._starts, self._ends = live_extents()
        self._seen = {"load": [], "store": []}

    def note(self, kind, addresses, itemsize, block):
        """Call this before the access, which could otherwise end the process."""
        used = np.unique(addresses)
        ends = self._ends[np.searchsorted(self._starts, used, "right") - 1]
        if ((used >= ends) | (used + itemsize > ends)).any():
            raise Fault(f"{self._name}: a {kind} is outside every tensor")
        if (used % itemsize).any():
            raise Fault(f"{self._name}: a {kind} is misaligned")
        self._seen[kind].append(np.stack([used, np.full_like(used, block)]))

    def check_races(self):
        stores = np.concatenate(self._seen["store"] or [np.empty((2, 0))], 1)
        if not stores.size:
            return
        written, writers = stores[:, stores[0].argsort()]
        touched, blocks = np.concatenate([stores, *self._seen["load"]], 1)
        place = np.searchsorted(written, touched).clip(max=len(written) - 1)
        if ((written[place] == touched) & (writers[place] != blocks)).any():
            raise Fault(f"{self._name}: a race, as one thread block writes what another uses")
