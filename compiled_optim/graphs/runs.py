"""One real call of the function, with copies in the place of the tensors that it is given."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private

from . import inputs
from .inputs import Call, Inputs
from .outcome import Outcome, detached
from .templates import Parts, is_data_container
from .watching.places import CONTENTS


class Run:
    """The caller's own containers hold the copies for a while, so all other writes reach them."""

    def __init__(self, call: Call, described: Inputs, given: Parts, copies: list[Tensor]) -> None:
        self._carried = [place for place in described.carried if place.kind is not CONTENTS]
        self._given = given
        pairs = zip(given.tensors, copies, strict=True)
        self._swaps = {id(tensor): copy for tensor, copy in pairs if copy is not tensor}
        self._versions = {id(copy): private.version_of(copy) for copy in self._swaps.values()}
        self.parts = Parts(copies, given.owners)
        self.call: Call = inputs.swapped(self._swaps.get, call)

    def start(self, function: Callable[..., Any], through: Callable[..., Any] | None = None) -> Any:
        """`through` gets the function and its arguments, and calls it."""
        inputs.swap(self._swaps, self.parts.owners, self._carried)
        args, keywords = self.call
        # Casts that autocast has cached would be stale weights, in a graph or after it.
        torch.clear_autocast_cache()
        try:
            if through is None:
                return function(*args, **dict(keywords))
            return through(function, *args, **dict(keywords))
        except BaseException:
            self.swap_back()
            raise
        finally:
            torch.clear_autocast_cache()

    def changed(self, known: Collection[int] = ()) -> list[int]:
        """The indices of the tensors that the call has changed in place."""
        found: dict[int, int] = {}
        for index, copy in enumerate(self.parts.tensors):
            version = self._versions.get(id(copy))
            if version is not None and (index in known or private.version_of(copy) != version):
                found.setdefault(id(copy), index)
        return [*found.values()]

    def differentiated(self) -> list[int]:
        """The indices of the copies for which the call has asked for a gradient."""
        copies = enumerate(self.parts.tensors)
        return [at for at, copy in copies if id(copy) in self._versions and copy.requires_grad]

    def conclude(
        self, result: Any, outcome: Outcome, written: Collection[int]
    ) -> tuple[Any, str | None]:
        """Finish a call that should be like `outcome`'s. Return its result and how it differs."""
        difference = outcome.difference(result, self.parts)
        if difference is None:
            result = outcome.copy_of_result(result, self.parts)
        else:
            result = detached(result, is_data_container)
        self.finish(outcome, written)
        return result, difference

    def finish(self, outcome: Outcome | None, written: Collection[int] = ()) -> None:
        """Give the caller's tensors what the copies have got, and put them back."""
        hand_back(
            self._given.tensors, self.parts.tensors, self.changed(written), self.differentiated()
        )
        self.swap_back(outcome)

    def swap_back(
        self, outcome: Outcome | None = None, more: dict[int, Tensor] | None = None
    ) -> None:
        pairs = [*zip(self._given.tensors, self.parts.tensors, strict=True)]
        swaps = {id(copy): tensor for tensor, copy in pairs if copy is not tensor}
        inputs.swap(swaps | (more or {}), self.parts.owners, self._carried)
        if outcome is not None:
            # What the function has stored must be on its device.
            moved = (copy for tensor, copy in pairs if tensor.device != copy.device)
            swaps |= {id(copy): copy.detach().clone() for copy in moved}
            outcome.swap(swaps | (more or {}), self.parts)


def hand_back(
    given: list[Tensor], copies: list[Tensor], changed: list[int], differentiated: list[int]
) -> None:
    for index in changed:
        given[index].detach().copy_(copies[index].detach())
    for index in differentiated:
        tensor, grad = given[index], copies[index].grad
        if tensor.is_leaf and not tensor.is_inference():
            tensor.requires_grad_()
            tensor.grad = None if grad is None else grad.to(tensor.device, copy=True)
