"""One real call of the function, with copies in the place of the caller's tensors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.graphs.watching.places import CONTENTS

from . import swapping
from .inputs import Call, Inputs
from .outcome import Outcome, detached
from .templates import Parts, is_data_container


class Invocation:
    """The caller's own containers hold the copies for a while, so all other writes reach them."""

    def __init__(
        self, call: Call, described: Inputs, originals: Parts, copies: list[Tensor]
    ) -> None:
        self._recurrent = [place for place in described.recurrent if place.kind is not CONTENTS]
        self._originals = originals
        pairs = zip(originals.tensors, copies, strict=True)
        self._swaps = {id(tensor): copy for tensor, copy in pairs if copy is not tensor}
        self._versions = {id(copy): private.version_of(copy) for copy in self._swaps.values()}
        self.parts = Parts(copies, originals.owners)
        self.call: Call = swapping.swapped(self._swaps, call)

    def start(self, function: Callable[..., Any], through: Callable[..., Any] | None = None) -> Any:
        """`through` gets the function and its arguments, and calls it."""
        swapping.swap(self._swaps, self.parts.owners, self._recurrent)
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
        return list(found.values())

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
            self._originals.tensors,
            self.parts.tensors,
            self.changed(written),
            self.differentiated(),
        )
        self.swap_back(outcome)

    def swap_back(
        self, outcome: Outcome | None = None, more: dict[int, Tensor] | None = None
    ) -> None:
        """Put the originals back where the copies are, and also make the swaps in `more`."""
        more = more or {}
        pairs = list(zip(self._originals.tensors, self.parts.tensors, strict=True))
        swaps = {id(copy): tensor for tensor, copy in pairs if copy is not tensor}
        swapping.swap(swaps | more, self.parts.owners, self._recurrent)
        if outcome is not None:
            # What the function has stored must be on its device.
            moved = (copy for tensor, copy in pairs if tensor.device != copy.device)
            swaps |= {id(copy): copy.detach().clone() for copy in moved}
            outcome.swap(swaps | more, self.parts)


def hand_back(
    originals: list[Tensor], copies: list[Tensor], changed: list[int], differentiated: list[int]
) -> None:
    """Give the originals the values and the gradients that the copies at these indices have."""
    for index in changed:
        originals[index].detach().copy_(copies[index].detach())
    for index in differentiated:
        tensor = originals[index]
        grad = copies[index].grad
        if tensor.is_leaf and not tensor.is_inference():
            tensor.requires_grad_()
            tensor.grad = None if grad is None else grad.to(tensor.device, copy=True)
