"""Dynamo's check of tensors, which is native code that every build of torch has."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

from torch import Tensor

from .private import _find

Guard = Callable[..., bool]

_TensorGuards = _find(
    "torch:_C._dynamo.guards.TensorGuards", lambda *_, **__: SimpleNamespace(check=lambda *_: False)
)


def guard_of(tensors: Sequence[Tensor]) -> Guard:
    """Tells whether as many other tensors have these types, dtypes, devices, shapes and strides.

    It also tells a negated or conjugated view from its base, and it holds no tensor. It may say no
    for other reasons, such as autocast. Give it only tensors that have strides: others abort it.
    """
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
