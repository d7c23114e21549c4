"""Each check of a launch can fail. These kernels are written by hand, and never built."""

import pytest
import torch

from compiled_optim.backends.source import TileKind
from compiled_optim.storage import memory
from tests.triton_check import simulation
from tests.triton_check.accesses import Fault
from tests.triton_check.function import Function

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics

@triton_heuristics.pointwise(triton_meta=dict(
    signature=dict(memory="*fp32", source="i64", target="i64", count="i32", XBLOCK="constexpr"),
    configs=[{(0,): [["tt.divisibility", 16]]}],
    constants={},
))
@triton.jit
def copy(memory, source, target, count, XBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(memory + target + x, tl.load(memory + source + x, x < count), x < count)
"""


@pytest.fixture(autouse=True)
def _interpreted():
    with simulation.interpreted():
        yield


def copy(source, target, count, grid=(2, 1, 1), base=0, aligned=False):
    """Each block copies four numbers. `source` and `target` are addresses."""
    launch = {
        "source": SOURCE,
        "blocks": {"XBLOCK": 4},
        "arrange": f"def arrange(memory, source, target, count): return {grid}, ()",
    }
    Function("copy", launch, TileKind(aligned=aligned)).run(base, source // 4, target // 4, count)


def test_a_sound_launch_passes():
    source, target = torch.arange(7.0), torch.zeros(7)
    copy(source.data_ptr(), target.data_ptr(), 7, aligned=True)
    assert torch.equal(source, target)


def test_an_access_past_the_end():
    short, long = torch.zeros(7), torch.zeros(8)
    with pytest.raises(Fault, match="load is outside"):
        copy(short.data_ptr(), long.data_ptr(), 8)
    with pytest.raises(Fault, match="store is outside"):
        copy(long.data_ptr(), short.data_ptr(), 8)


def test_an_access_to_the_padding_of_a_flat_buffer():
    layouts = [memory.Layout.contiguous([7])] * 2
    first, second = memory.allocate(layouts, torch.float32, torch.device("cpu"))
    copy(first.data_ptr(), second.data_ptr(), 7)
    with pytest.raises(Fault, match="outside"):
        copy(first.data_ptr(), second.data_ptr(), 8)


def test_an_access_to_a_freed_tensor():
    target = torch.zeros(8)
    with pytest.raises(Fault, match="load is outside"):
        copy(torch.zeros(8).data_ptr(), target.data_ptr(), 8)


def test_a_misaligned_vector():
    source, target = torch.zeros(9), torch.zeros(8)
    copy(source.data_ptr() + 4, target.data_ptr(), 8)
    with pytest.raises(Fault, match="load is misaligned"):
        copy(source.data_ptr() + 4, target.data_ptr(), 8, aligned=True)


def test_races():
    source, target = torch.zeros(9), torch.zeros(8)
    copy(source.data_ptr(), source.data_ptr(), 8)
    with pytest.raises(Fault, match="race"):  # one reads what the other writes
        copy(source.data_ptr(), source.data_ptr() + 4, 8)
    with pytest.raises(Fault, match="race"):  # both write the same
        copy(source.data_ptr(), target.data_ptr(), 4, grid=(1, 2, 1))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (dict(base=8), "not a multiple of 16"),
        (dict(count=2**31), "overflows 32 bits"),
        (dict(grid=(1, 2**16, 1)), "refuses the grid"),
        (dict(grid=(0, 1, 1)), "refuses the grid"),
    ],
)
def test_a_wrong_parameter(wrong, message):
    with pytest.raises(Fault, match=message):
        copy(0, 0, **dict(count=8) | wrong)
