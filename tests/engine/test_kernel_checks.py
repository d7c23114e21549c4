"""What stands between Inductor's code and the weights: guards, loop order, and a trial run."""

import subprocess
import sys

import pytest
import torch

import compiled_optim as co
from compiled_optim.backends import check, kernels
from compiled_optim.backends.launch import Kernel
from compiled_optim.backends.store import Entry
from tests.support import make_grads, make_params
from tests.table import set_grads

pytestmark = pytest.mark.xdist_group("SGD")
CPU = torch.device("cpu")

# This teaches Inductor new operations, so it gets a process of its own, as the worker does.
GENERATING = """
import pytest, torch
from compiled_optim._torch import cpp, inductor

def row_sums(source, target, rows, last):
    shape = [rows.shape[0], last.shape[0]]
    values = inductor.load(source, None, 1, 0, [shape[1], 1], shape)
    inductor.store(target, None, 1, 0, [1], values.sum(1))

def generate(longest):
    sizes = {"rows": (100, 2**31), "last": (768, longest)}
    return inductor.generate(row_sums, [torch.float32] * 2, sizes, {}, torch.device("cpu"))

cpp.choose_instructions(torch.backends.cpu.get_cpu_capability(), "g++")
assert generate(4096).kernels
with pytest.raises(RuntimeError, match="unknown guard .* <= 4096"):
    generate(4097)

def update(source, target, other, length, mix):
    x = inductor.load(source, None, 1, 0, [1], length.shape)
    inductor.store(target, None, 1, 0, [1], x + 1)
    inductor.store(other, None, 1, 0, [1], x * mix(x + 1))

for mix, arguments in ((torch.sqrt, {0, 1, 2}), (lambda x: x.cumsum(0), {1, 2})):
    function = lambda source, target, other, length: update(source, target, other, length, mix)
    sizes, cpu = {"length": (768, 2**31)}, torch.device("cpu")
    found = inductor.generate(function, [torch.float32] * 3, sizes, {0: 1}, cpu)
    # In two loops, the second must not read x from memory that the first has overwritten.
    assert {at for at in found.order if isinstance(at, int)} == arguments
"""


def test_an_unknown_guard_stops_compiling_and_a_split_loop_is_told_of_aliases():
    result = subprocess.run([sys.executable, "-c", GENERATING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_trial_catches_a_compiled_kernel_that_skips_elements():
    params = make_params([(40,)], torch.float32)
    set_grads(params, make_grads(params, 0))
    opt = co.SGD(params, lr=0.1, compile=True)
    opt.step()
    (need,) = (need for need in opt._engine.planner.mode._needs if "last" in need.source.sizes)
    (kernel,) = kernels.load([need], "SGD")
    check.check(kernel, need.source, CPU)

    meta, binaries = kernel.entry
    place = meta["order"].index("last")
    header, body = meta["call"].split("\n", 1)
    shortened = f"{header}\n    args[{place}] = min(args[{place}], 32)\n{body}"
    with pytest.raises(RuntimeError, match="differs from the eager rule in its weight"):
        check.check(Kernel(Entry({**meta, "call": shortened}, binaries), CPU), need.source, CPU)
