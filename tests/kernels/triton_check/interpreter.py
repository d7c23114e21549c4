"""Runs a Triton function on the CPU, one thread block after another."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401 (`_patch_lang` looks for it among our globals)
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.kernels.triton_check.accesses import Accesses, Fault


def interpret(function, values, blocks):
    """Every parameter has 64 bits."""
    arguments = [tl.tensor(TensorHandle(np.array([n]), tl.int64), tl.int64) for n in values]
    accesses = Accesses(function.__name__)
    builder = interpreter.interpreter_builder

    def note(kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape) != 0]
        itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        accesses.note(kind, addresses, itemsize, builder.grid_idx[0])

    with _interpreting(function, note):
        builder.set_grid_dim(blocks, 1, 1)
        for block in range(blocks):
            builder.set_grid_idx(block, 0, 0)
            function.fn(*arguments)
    accesses.check_races()


@contextlib.contextmanager
def _interpreting(function, note):
    load = InterpreterBuilder.create_masked_load
    store = InterpreterBuilder.create_masked_store

    def checked_load(builder, pointers, mask, *rest):
        note("load", pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, value, mask, *rest):
        note("store", pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    with (
        contextlib.ExitStack() as stack,
        mock.patch.multiple(
            InterpreterBuilder,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            cast_impl=_cast,
        ),
        mock.patch.object(triton.JITFunction, "__call__", lambda f, *a, **k: f.fn(*a, **k)),
        mock.patch.dict(function.fn.__globals__, libdevice=_LIBDEVICE),
        np.errstate(all="ignore"),
    ):
        stack.callback(interpreter._patch_lang(interpret).restore)
        stack.enter_context(mock.patch.object(tl, "multiple_of", _multiple_of))
        # Triton 3.6 calls `int` on a vector of one element, which NumPy 2.4 refuses.
        stack.enter_context(
            mock.patch.object(tl.tensor, "__index__", lambda t: int(t.handle.data.item()))
        )
        yield


def _multiple_of(value, factor):
    """Triton moves whole vectors on the strength of this."""
    if (value.handle.data % factor).any():
        raise Fault(f"{value.handle.data} is said to be a multiple of {factor}")
    return value


def _cast(builder, source, to, cast=InterpreterBuilder.cast_impl):
    """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if to.scalar != tl.bfloat16:
        return cast(builder, source, to)
    return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), to.scalar)


def _elementwise(function):
    def call(first, *others):
        data = function(*(value.handle.data for value in (first, *others)))
        if data.dtype == bool:
            return tl.tensor(TensorHandle(data, tl.int1), first.type.with_element_ty(tl.int1))
        return tl.tensor(TensorHandle(data, first.dtype), first.type)

    return call


_EXPONENTIALS = ("exp", "exp2", "expm1", "log", "log1p", "log2", "tanh")
_NUMPY = ("ceil", "floor", "isinf", "isnan", "sqrt", *_EXPONENTIALS)
_LIBDEVICE = SimpleNamespace(
    **{name: _elementwise(getattr(np, name)) for name in _NUMPY},
    pow=_elementwise(np.power),
    rsqrt=_elementwise(lambda x: 1 / np.sqrt(x)),
)
