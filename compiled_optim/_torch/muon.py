"""Runs torch.optim.Muon in float32, for which it has no option."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class _NeverCast(Tensor):
    """A tensor whose casts return an ordinary copy in its own dtype."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.clone()

    def bfloat16(self) -> Tensor:
        return self.clone()


@contextmanager
def muon_without_bfloat16() -> Iterator[None]:
    """In this block, torch's Muon orthogonalizes each update without casting it to bfloat16."""
    module: Any = sys.modules[torch.optim.Muon.step.__module__]
    orthogonalize = module._zeropower_via_newtonschulz

    def orthogonalize_uncast(update: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return orthogonalize(update.as_subclass(_NeverCast), *args, **kwargs)

    module._zeropower_via_newtonschulz = orthogonalize_uncast
    try:
        yield
    finally:
        module._zeropower_via_newtonschulz = orthogonalize
