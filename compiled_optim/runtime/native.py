"""Fetches the tracker's library. It changes no numbers, so no step waits for it."""

import ctypes
import functools
import warnings
from typing import cast

import torch

from ..backends.launch import load_library
from ..backends.orders import orders
from ..backends.target import Target, build_problem, key_of
from ..storage import tracker

# It has no vector code, so one build serves every CPU.
_TARGET = Target("cpu", "any CPU")
_is_settled = False


@functools.cache
def key() -> str:
    return key_of(_TARGET, tracker.source())


def order() -> None:
    if not _is_settled:
        orders.place(key(), tracker.source(), _TARGET, "the tracker")


def poll() -> None:
    """Install the library if it has come."""
    global _is_settled
    if _is_settled:
        return
    try:
        if not orders.is_known(key()):
            order()
        if orders.have_arrived([key()]):
            _is_settled = True
            entry, _ = orders.take(key())
            library = load_library(entry.binaries["library"], ctypes.PyDLL)
            tracker.install(cast(ctypes.PyDLL, library))
    except Exception as error:
        _is_settled = True
        if not (build_problem(_TARGET) and torch.cuda.is_initialized()):
            message = f"compiled_optim has no native tracker, so small tensors cost more: {error}"
            warnings.warn(message, stacklevel=1)
