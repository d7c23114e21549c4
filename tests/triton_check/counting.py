"""What a CUDA step launches. No kernel runs."""

import re
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.triton_check import simulation
from tests.triton_check.function import Function

# The differences of the offsets, and then the sums.
_SEVERAL = {"segment_reduce": 2}


class Launches(NamedTuple):
    triton: list[Function]
    others: list[str]

    @property
    def total(self):
        return len(self.triton) + len(self.others)


class _AtenLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or re.search("empty|record_function|is_set_to", name)):
            self.names += [name] * _SEVERAL.get(name, 1)
        return function(*args, **kwargs or {})


def untouched_params(shapes, dtype=torch.float32):
    """Weights with gradients, which take no memory while nothing reads them."""
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def count(case, shapes):
    """The launches of a step after the first, with its gradients at new addresses."""
    with simulation.dry() as launches:
        params = untouched_params(shapes, case.dtype)
        opt = case.config.build(params, True, **case.extras)
        simulation.wait_for_tracker()
        opt.step()
        launches.clear()
        with _AtenLaunches() as aten:
            opt.step()
    assert opt.compiled
    # On the CPU, kernels read the host's own table.
    return Launches(launches, ["upload of the address table", *aten.names])
