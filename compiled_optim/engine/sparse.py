"""Sparse COO gradients, handled without coalescing, whose result has a data-dependent size."""

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.devices import kind_of

from .cohort import Cohort
from .inputs import Algorithm, StepInputs
from .storage.memory import Layout
from .storage.sharding import is_distributed
from .storage.slot import Slot, is_large


def densify(grad: Tensor, marks_unlisted: bool) -> Tensor:
    """`Step.listed` knows the elements that are not listed by their −0."""
    indices, values = private.sparse_entries(grad)
    leading, trailing = grad.shape[: len(indices)], grad.shape[len(indices) :]
    rows = values.new_zeros(len(values), dtype=torch.int64)
    for index, stride in zip(indices, Layout.contiguous(leading).strides, strict=True):
        rows += index * stride
    dense = values.new_full((leading.numel(), *trailing), -0.0 if marks_unlisted else 0.0)
    return _add_rows(dense, rows, list_all(values) if marks_unlisted else values).view(grad.shape)


def list_all(values: Tensor) -> Tensor:
    """The same values with no −0."""
    return values + 0.0


def wants_rows(algorithm: Algorithm, inputs: StepInputs, slot: Slot, grad: Tensor) -> bool:
    """Whether gathering the gradient's rows will do, and costs less than a pass over the table."""
    indices, values = private.sparse_entries(grad)
    return (
        inputs.rows_suffice
        and algorithm.sparse_support(inputs.groups[slot.group]) == "rows"
        and is_large(slot.param)
        and not (is_distributed(slot.param) or grad.is_complex())
        and grad.ndim > 1
        and slot.program.form.block != "channel_block"
        and len(indices) == 1
        and 0 < 4 * len(values) <= len(grad)
    )


def _add_rows(target: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    # Each of these adds repeated rows in a fixed order only on its own kind of device.
    if target.is_cuda:
        return target.index_put_((rows,), values, accumulate=True)
    return target.index_add_(0, rows, values)


def _put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    # index_copy_ moves one element at a time, so it is given the widest that there are.
    wide = torch.complex128
    is_aligned = all(n % wide.itemsize == 0 for n in (values[0].nbytes, target.data_ptr()))
    is_dense = target.is_contiguous() and values.is_contiguous()
    if is_aligned and is_dense and kind_of(target.device).has_float64:
        target, values = target.flatten(1).view(wide), values.flatten(1).view(wide)
    target.index_copy_(0, rows, values)


class RowUpdate(Cohort):
    """Stands in for the cohort of one table, and updates only the rows that a gradient lists."""

    def __init__(self, table: Cohort, grad: Tensor) -> None:
        (whole,) = table.slots
        indices, values = private.sparse_entries(grad)
        self._rows, order = indices[0].sort()
        # A repeated row is summed into its first copy; the others are idle, and get its result.
        self._firsts = torch.searchsorted(self._rows, self._rows)
        places = torch.empty_like(order).index_copy_(0, order, self._firsts)
        self._grad = _add_rows(values.new_zeros(values.shape), places, values)

        weight = whole.param.detach().index_select(0, self._rows).contiguous()
        part = Slot(
            {whole.param_index: weight}, whole.param_index, whole.group, whole.name, whole.program
        )
        self._pairs = [(whole.param.detach(), weight)]
        for ref, buffer in whole.buffers.items():
            part.buffers[ref] = buffer
            if ref.unit not in ("tensor", "column"):
                part.buffers[ref] = buffer.index_select(0, self._rows).contiguous()
                self._pairs.append((buffer, part.buffers[ref]))
        super().__init__([part], table.vectors, None)
        self.start(table.label, table.pool)

    def load(self, grads: dict[int, Tensor]) -> None:
        super().load({self.slots[0].param_index: self._grad})

    def write_back(self) -> None:
        super().write_back()
        for buffer, updated in self._pairs:
            # The gradient's memory is free again, and new pages cost more than the copy.
            fits = (updated.dtype, updated.shape) == (self._grad.dtype, self._grad.shape)
            spare = self._grad if fits else torch.empty_like(updated)
            _put_rows(buffer, self._rows, torch.index_select(updated, 0, self._firsts, out=spare))
