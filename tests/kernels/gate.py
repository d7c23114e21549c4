"""Lets a test decide when a build in the background ends."""

from types import SimpleNamespace
from unittest import mock

from compiled_optim.engine import compile_mode
from compiled_optim.kernels.build_queue import build_queue


def kernels_arrive(has_come):
    """Within this context a build in the background ends when `has_come()` says so."""
    gate = SimpleNamespace(
        set_background=build_queue.set_background,
        is_known=build_queue.is_known,
        cancel=build_queue.cancel,
        are_ready=lambda keys: has_come() and build_queue.wait(keys),
    )
    return mock.patch.object(compile_mode, "build_queue", gate)
