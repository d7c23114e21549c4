"""What stands between Inductor's code and the weights: guards, loop order, and a trial run."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import compiled_optim as co
from compiled_optim.kernels import check, loader, loops
from tests.support import make_grads, make_params, set_grads

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("SGD")]
CPU = torch.device("cpu")

# This teaches Inductor new operations, so it gets a process of its own, as the worker does.
GENERATING = """
import pytest, torch
from compiled_optim._torch import cpp, inductor

def row_sums(source, target, rows, last):
    shape = [rows.shape[0], last.shape[0]]
    values = inductor.load(source, [shape[1], 1], shape)
    inductor.store(target, [1], values.sum(1) if shape[1] <= 4096 else values.mean(1))

def generate(longest):
    sizes = {"rows": (100, 2**31), "last": (768, longest)}
    pointers = [("source", torch.float32), ("target", torch.float32)]
    return inductor.generate(row_sums, pointers, sizes, torch.device("cpu"))

cpp.choose_instructions(torch.backends.cpu.get_cpu_capability(), "g++")
assert generate(4096).kernels
with pytest.raises(RuntimeError, match="unknown guard .* <= 4096"):
    generate(4097)

def update(mix):
    def function(source, target, other, length):
        x = inductor.load(source, [1], length.shape)
        inductor.store(target, [1], x + 1)
        inductor.store(other, [1], mix(x))

    pointers = [(name, torch.float32) for name in ("x", "x", "other")]
    return inductor.generate(function, pointers, {"length": (768, 2**31)}, torch.device("cpu"))

assert not update(torch.sqrt).temporaries
# In two loops, the second must not read x from memory that the first has overwritten.
assert update(lambda x: x[:1] * 2).temporaries
with pytest.raises(RuntimeError, match="no code of its own for the operation `cumsum`"):
    update(lambda x: x.cumsum(0))
"""


def test_an_unknown_guard_stops_compiling_and_a_split_loop_is_told_of_aliases():
    result = subprocess.run([sys.executable, "-c", GENERATING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def last_kernel(dtype, cls=co.SGD, **options):
    """That of the optimizer's pass, and its source."""
    params = make_params([(64, 128)], dtype)
    set_grads(params, make_grads(params, 0))
    opt = cls(params, lr=0.1, compile=True, **options)
    opt.step()
    *_, need = (need for need in opt._engine.mode._needs if not need.source.is_per_tensor)
    return *loader.load([need], "SGD"), need.source


def test_the_trial_catches_a_compiled_kernel_that_skips_elements():
    kernel, source = last_kernel(torch.float32)
    check.check(kernel, source, CPU)
    hasty = SimpleNamespace(bind=lambda addresses, tiles, _: kernel.bind(addresses, tiles - 1, _))
    with pytest.raises(RuntimeError, match="differs from the eager rule"):
        check.check(hasty, source, CPU)


def test_the_trial_does_not_depend_on_the_default_device():
    kernel, source = last_kernel(torch.float32)
    with torch.device("meta"):
        check.check(kernel, source, CPU)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="tuned for x86"
)
def test_every_edit_of_inductors_code_finds_something_to_edit():
    built = last_kernel(torch.bfloat16), last_kernel(torch.float32, co.AdamW, state_bits=8)
    made = {name for kernel, _ in built for name in kernel.entry.meta["edits"]}
    assert made == {edit.__name__ for edit in loops.EDITS}
