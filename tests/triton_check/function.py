"""What stands in for a loaded cubin: it checks each launch, and may interpret it."""

import functools
import inspect
import re
from unittest import mock

from torch._inductor.runtime import triton_helpers

from compiled_optim._torch.triton import load_function
from compiled_optim.backends.source import define
from tests.triton_check.accesses import Fault
from tests.triton_check.interpreter import interpret
from tests.triton_check.ptx import pointer_widths

_LARGEST_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


@functools.cache
def _load(name, source):
    with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        function, meta = load_function(name, source)
    return function, meta["triton_meta"]


class Function:
    def __init__(self, name, launch, kind, is_interpreted=True):
        self.name, self.launch, self.kind = name, launch, kind
        self._is_interpreted = is_interpreted
        self._function, self._meta = _load(name, launch["source"])
        self._arrange = define(launch["arrange"], "arrange")

    def run(self, *numbers):
        grid, _ = self._arrange(*numbers)
        named = inspect.signature(self._arrange).bind(*numbers).arguments | self.launch["blocks"]
        self._check(grid, named)
        if self._is_interpreted:
            signature = self._meta["signature"]
            # Weights, gradients and state are reached from address 0.
            memory = [name for name, kind in signature.items() if "*" in kind and not named[name]]
            vectors = [name for name in memory if self.kind.aligned and not self._is_scalar(name)]
            interpret(self._function, signature, named, grid, vectors)

    def _is_scalar(self, name):
        """Whether the PTX moves it one number at a time, as it must state for each row."""
        bits = int(re.sub(r"\D", "", self._meta["signature"][name]))
        return self._widths[name] == {bits}

    @functools.cached_property
    def _widths(self):
        return pointer_widths(self.launch)

    def _check(self, grid, named):
        if not all(0 < n <= largest for n, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise Fault(f"{self.name}: CUDA refuses the grid {grid}")
        hints, constants = self._meta["configs"][0], self._meta["constants"]
        for place, (name, kind) in enumerate(self._meta["signature"].items()):
            value = named[name]
            if hints.get((place,)) and value % 16:
                raise Fault(f"{self.name}: {name} is {value}, and not a multiple of 16")
            if kind == "i32" and not -(2**31) <= value < 2**31:
                raise Fault(f"{self.name}: {name} is {value}, which overflows 32 bits")
            if constants.get(name, value) != value:
                raise Fault(f"{self.name}: {name} is {value}, but was built as {constants[name]}")
