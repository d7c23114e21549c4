"""How gradients pass into and out of a graph."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from compiled_optim._torch import modes, private
from compiled_optim.graphs.observing.gradient_use import GradientUse, get_grad
from compiled_optim.graphs.values.inputs import copy_to

# The number of entries that `OutputGradients._count_users` has for each gradient.
_COUNTS_PER_GRADIENT = 4
# For each gradient that a graph hands out, that graph's own tensor over the same memory.
_backing = WeakIdKeyDictionary()


def come_from_a_graph(grads: list[Tensor]) -> bool:
    return all(grad in _backing for grad in grads)


class InputGradients:
    """Gradients from before a call. A graph reads them where they lay at first, or in copies."""

    def __init__(self, use: GradientUse, copies: bool, are_changed: bool) -> None:
        self._params = use.read
        self._are_changed = are_changed
        self._grads = use.read_grads()
        self.copies = copies and bool(use.read)
        with torch.inference_mode(False):
            self._own = [
                copy_to(grad.device, grad) if copies else _backing.get(grad, grad)
                for grad in self._grads
            ]
        self._places = _places(self._own, self.copies)

    def suit(self) -> bool:
        """Whether the graph can read the gradients that the weights have now."""
        if not self._params:
            return True
        grads = list(map(get_grad, self._params))
        return not any(g.is_sparse for g in grads) and _places(grads, self.copies) == self._places

    @contextmanager
    def in_place_for_capture(self) -> Iterator[None]:
        for param, own in zip(self._params, self._own, strict=True):
            param.grad = own
        try:
            yield
        finally:
            for param, own, grad in zip(self._params, self._own, self._grads, strict=True):
                if param.grad is own:
                    param.grad = grad

    def own(self) -> list[Tensor]:
        return self._own

    def before_replay(self) -> None:
        if self.copies:
            self._grads = list(map(get_grad, self._params))
            modes.copy_each(self._own, self._grads)

    def after_replay(self) -> None:
        if self.copies and self._are_changed:
            modes.copy_each(self._grads, self._own)
        self._grads = []


class OutputGradients:
    """The gradients that a call leaves. Make this right after the capture.

    A graph leaves its gradients in the same memory each time. It hands that memory out as long as
    nobody keeps a gradient past the next call, and otherwise hands out copies.
    """

    def __init__(self, use: GradientUse, copies: bool) -> None:
        renewed = set(map(id, use.renewed))
        # The call sets their `grad` to None, or to a tensor from before it.
        self._fixed_params = [param for param in use.assigned if id(param) not in renewed]
        self._fixed = list(map(get_grad, self._fixed_params))
        self._params = use.renewed
        self.own: list[Tensor] = [grad.detach() for grad in map(get_grad, use.renewed)]
        is_read_again = not renewed.isdisjoint(map(id, use.read))
        is_dense = all(modes.is_addressable(private.local_shard(grad)) for grad in self.own)
        self._copies = copies or is_read_again or not is_dense
        self._handed = [] if self._copies else list(map(_with_own_storage, self.own))
        self._parts = list(map(private.local_shard, self._handed))
        self._kept_storages = list(map(modes.storage_of, self._parts))
        self._storages = list(map(modes.memory_of, self._parts))
        # More users than in these two states show that somebody keeps a gradient.
        self.clear()
        self._when_detached = self._count_users()
        self._assign(self._handed)
        self._when_attached = self._count_users()

    @property
    def hands_out_memory(self) -> bool:
        return bool(self._handed)

    def are_kept(self) -> bool:
        """Whether anything but the weights refers to a gradient that a replay would overwrite."""
        if not self._handed:
            return False
        counts = self._count_users()
        if counts == self._when_attached and self._are_attached():
            return False
        attached = list(map(is_, map(get_grad, self._params), self._handed)) * _COUNTS_PER_GRADIENT
        usual = zip(attached, self._when_attached, self._when_detached, strict=True)
        return counts != [one if is_attached else other for is_attached, one, other in usual]

    def hand_out(self) -> None:
        if self._copies:
            self._assign([grad.clone() for grad in self.own])
        elif not self._are_attached():
            self._assign(self._handed)
        if not all(map(is_, map(get_grad, self._fixed_params), self._fixed)):
            for param, grad in zip(self._fixed_params, self._fixed, strict=True):
                param.grad = grad

    def clear(self) -> None:
        for param in self._params:
            param.grad = None

    def _assign(self, grads: list[Tensor]) -> None:
        for param, grad in zip(self._params, grads, strict=False):
            param.grad = grad

    def _are_attached(self) -> bool:
        return all(map(is_, map(get_grad, self._params), self._handed))

    def _count_users(self) -> list[int]:
        """The references to each Python object, tensor and storage, and then each address.

        The addresses show `grad.data = other`.
        """
        return [
            *map(sys.getrefcount, self._handed),
            *map(modes.count_tensor_users, self._parts),
            *map(modes.count_storage_users, self._storages),
            *map(Tensor.data_ptr, self._parts),
        ]


def _with_own_storage(grad: Tensor) -> Tensor:
    """The same memory in another storage object, whose users are then all outside the graph."""
    local = private.local_shard(grad)
    with torch.inference_mode(False):
        handed = local.new_empty(0).set_(
            modes.storage_of(local)[:], local.storage_offset(), local.shape, local.stride()
        )
        if local is not grad:
            handed = private.wrap_shard(handed, grad, grad.shape)
    _backing[handed] = grad
    return handed


def _places(grads: list[Tensor], anywhere: bool) -> list[tuple[object, ...]]:
    """What must stay the same of each gradient. One that is copied may lie `anywhere`."""
    parts = [private.local_shard(grad) for grad in grads if not grad.is_sparse]
    if anywhere:
        return [(part.shape, part.dtype) for part in parts]
    return [(part.data_ptr(), part.stride(), part.dtype) for part in parts]
