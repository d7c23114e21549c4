"""What a CUDA step launches. No kernel runs."""

import functools
import re
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compiled_optim.engine.addresses import AddressTable
from compiled_optim.engine.matrices import Batch
from compiled_optim.engine.storage import staging
from compiled_optim.tool.bench.shapes import SHAPE_SETS
from tests.kernels.triton_check import simulation
from tests.kernels.triton_check.function import Launched
from tests.kernels.triton_check.instructions import cost_of

# One of GPT-2's blocks.
BLOCK = SHAPE_SETS["gpt2"]()[2:14]
UPLOAD = "upload of the address table"
_will_read = AddressTable.will_read


class Launches(NamedTuple):
    triton: list[Launched]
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
            self.names.append(name)
        return function(*args, **kwargs or {})


def untouched_params(shapes, dtype=torch.float32):
    """Weights with gradients, which take no memory while nothing reads them."""
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def _will_read_new_addresses(table, part):
    table._staged.clear()
    _will_read(table, part)


def count(case, shapes, architecture="90"):
    """The launches of a step after the first, with its gradients at new addresses."""
    config = case.config
    with simulation.dry(architecture) as launches:
        params = untouched_params(shapes, case.dtype)
        opt = config.build(params, True, **case.extras)
        simulation.wait_for_tracker()
        step = opt.step
        if config.in_backward or config.needs_loss:
            grads = [param.grad for param in params]
            step = functools.partial(config.step, opt, params, grads)
        step()
        launches.clear()
        with (
            _AtenLaunches() as aten,
            mock.patch.object(AddressTable, "will_read", _will_read_new_addresses),
            mock.patch.object(staging, "overwrite") as overwrite,
        ):
            step()
    assert opt.compiled
    return Launches(launches, [UPLOAD] * overwrite.call_count + aten.names)


def cost(case, shapes=BLOCK):
    """A step's `Cost`. Matrix functions are torch's own kernels, and are left out."""
    with mock.patch.object(Batch, "run"):
        launches = count(case, shapes).triton
    return cost_of(launches)
