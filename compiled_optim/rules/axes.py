"""Products of a batch of tensors with one square matrix for each of their dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Axes:
    # The weight's dimensions in the order in which they are read, and their sizes once merged.
    order: tuple[int, ...]
    sizes: tuple[int, ...]
    # Which of those have a matrix.
    chosen: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], longest: int, merge: bool, channels_last: bool) -> "Axes":
        """`merge` joins neighbours, from the left, while they are no longer than `longest`."""
        order = (0, 3, 1, 2) if merge and channels_last and len(shape) == 4 else range(len(shape))
        sizes: list[int] = []
        for size in (shape[dim] for dim in order):
            if merge and sizes and (size == 1 or sizes[-1] == 1 or sizes[-1] * size <= longest):
                sizes[-1] *= size
            else:
                sizes.append(size)
        chosen = (axis for axis, size in enumerate(sizes) if size <= longest)
        return cls(tuple(order), tuple(sizes), tuple(chosen))

    def fold(self, batch: Tensor) -> Tensor:
        return batch.permute(0, *(dim + 1 for dim in self.order)).reshape(-1, *self.sizes)

    def unfold(self, folded: Tensor, like: Tensor) -> Tensor:
        dims = [0, *(dim + 1 for dim in self.order)]
        permuted = folded.reshape([like.shape[dim] for dim in dims])
        return permuted.movedim(list(range(len(dims))), dims)

    def multiply(self, batch: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        """Each matrix, transposed, along its dimension: Aᵀ·X·B for a matrix X."""
        folded = self.fold(batch)
        for axis, matrix in zip(self.chosen, matrices, strict=True):
            moved = folded.movedim(axis + 1, -1)
            folded = (_rows(moved) @ matrix).view(moved.shape).movedim(-1, axis + 1)
        return self.unfold(folded, batch)

    def grams(self, batch: Tensor) -> Iterator[Tensor]:
        """Xᵢ·Xᵢᵀ, where Xᵢ is X unfolded with dimension i as its rows."""
        folded = self.fold(batch)
        for axis in self.chosen:
            rows = _rows(folded.movedim(axis + 1, -1))
            yield rows.mT @ rows


def _rows(batch: Tensor) -> Tensor:
    return batch.reshape(len(batch), -1, batch.shape[-1])
