"""The per-tile sums that one pass leaves, and their totals by tensor, added in a fixed order."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import memory
from .batch import Batch
from .geometry import round_up
from .recorder import Ref
from .sharding import Sharding


class Sums:
    def __init__(
        self, names: Sequence[int], batches: Sequence[Batch], sharding: Sharding | None
    ) -> None:
        ordinals = [slot.ordinal for batch in batches for slot in batch.slots]
        count, device = len(ordinals), batches[0].device
        self._names, self._sharding = names, sharding
        # Even lengths keep every operand aligned; the gaps stay zero.
        lengths = [round_up(batch.tiles, 2) for batch in batches]
        *self._starts, tiles = itertools.accumulate(lengths, initial=0)
        self._partials = torch.zeros(len(names), tiles, dtype=torch.float64, device=device)
        self._totals = self._partials.new_zeros(len(names), round_up(count, 2))
        self.totals = {Ref("tensor_total", n): self._totals[i, :count] for i, n in enumerate(names)}

        firsts = [s + t for s, b in zip(self._starts, batches, strict=True) for t in b.first_tiles]
        firsts += [tiles] * (count % 2)
        offsets = [row * tiles + first for row in range(len(names)) for first in firsts]
        self._offsets = None
        if count > 1 and tiles:
            self._offsets = memory.upload([*offsets, len(names) * tiles], torch.int64, device)
        if self._sharding:
            # Ranks lay uneven shards out differently, so they exchange sums in parameter order.
            order = sorted(range(count), key=ordinals.__getitem__)
            self._order = memory.upload(order, torch.int64, device)

    def partials(self, batch: int) -> dict[Ref, Tensor]:
        rows = self._partials[:, self._starts[batch] :]
        return {
            Ref("tensor_partial", name): row for name, row in zip(self._names, rows, strict=True)
        }

    def complete(self) -> None:
        if self._offsets is None:
            self._totals.copy_(self._partials.sum(1, keepdim=True))
        else:
            flat = self._partials.view(-1)
            totals = torch.segment_reduce(flat, "sum", offsets=self._offsets, unsafe=True)
            self._totals.view(-1).copy_(totals)
        if self._sharding:
            exchanged = self._totals.index_select(1, self._order)
            self._sharding.add_shards(exchanged)
            self._totals.index_copy_(1, self._order, exchanged)
