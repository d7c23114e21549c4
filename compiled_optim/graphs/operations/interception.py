"""The modes through which a recording sees a call's operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from compiled_optim._torch import modes

from .recording import Recording


@contextmanager
def intercepting(recording: Recording) -> Iterator[None]:
    with modes.as_a_capture_sees_it(), _Calls(recording), _Operations(recording):
        yield


class _Operations(modes.EagerMode):
    """Shows each operation to the recording, before and after it runs."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and self._recording.is_for_a_subclass(args, kwargs):
            return NotImplemented  # it comes back as operations on the plain tensors inside
        begun = self._recording.begin(op, args, kwargs)
        result = op(*args, **kwargs)
        if begun is not None:
            self._recording.end(begun, result)
        return result


class _Calls(TorchFunctionMode):
    """Shows torch's functions to the checks, since on a CPU `.tolist()` runs no operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._checks = recording.checks

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._checks is None:
            return call(*args, **kwargs)
        is_exempt = self._checks.before_call(call, args, kwargs)
        self._checks.exempt_depth += is_exempt
        try:
            return call(*args, **kwargs)
        finally:
            self._checks.exempt_depth -= is_exempt
