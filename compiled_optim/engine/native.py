"""Fetches the tracker's library. It changes no numbers, so no step waits for it."""

import contextlib
import ctypes
import functools
import logging
import sysconfig
import warnings
from typing import cast

from compiled_optim.kernels.build_queue import build_queue
from compiled_optim.kernels.launch import load_library
from compiled_optim.kernels.store import Entry
from compiled_optim.kernels.target import Target, build_problem, key_of

from .storage import tracker

# It has no vector code, so one build serves every CPU.
_TARGET = Target("cpu", "any CPU")
# Whether the library has come or never will.
# Its loops count on the GIL to keep other threads from changing what they read.
_is_settled = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


@functools.cache
def key() -> str:
    return key_of(_TARGET, tracker.source())


def _submit() -> None:
    build_queue.submit(key(), tracker.source(), _TARGET, "the tracker")


def request() -> None:
    """What goes wrong, `poll` will say."""
    if not _is_settled:
        with contextlib.suppress(Exception):
            _submit()


def is_unavailable() -> bool:
    """Whether it is certain that the library will not come."""
    return _is_settled and tracker.library is None


def fetch() -> Entry:
    """Wait for the library. Raises CompileError."""
    _submit()
    build_queue.wait()
    return build_queue.take(key())[0]


def poll() -> None:
    """Install the library if it has come."""
    global _is_settled
    if _is_settled:
        return
    try:
        if not build_queue.is_known(key()):
            _submit()
        if build_queue.are_ready([key()]):
            _is_settled = True
            entry, _ = build_queue.take(key())
            library = load_library(entry.binaries["library"], ctypes.PyDLL)
            tracker.install(cast(ctypes.PyDLL, library))
    except Exception as error:
        _is_settled = True
        message = f"compiled_optim has no native tracker, so small tensors cost more: {error}"
        # Neither a GPU nor a filled store calls for a C++ compiler.
        if build_problem(_TARGET):
            logging.getLogger("compiled_optim").info(message)
        else:
            warnings.warn(message, stacklevel=1)
