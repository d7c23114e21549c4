"""Each check of a launch can fail. These kernels are written by hand, and never built."""

import pytest
import torch

from compiled_optim._torch.triton import load_function
from compiled_optim.engine.storage import memory
from tests.kernels.triton_check import simulation
from tests.kernels.triton_check.accesses import Fault
from tests.kernels.triton_check.function import Function
from tests.kernels.triton_check.interpreter import interpret

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def copy(source, target, count, distance, alignment):
    x = tl.program_id(0) * distance + tl.arange(0, 4)
    source = tl.multiple_of(source.to(tl.pointer_type(tl.float32)), int(alignment))
    tl.store(target.to(tl.pointer_type(tl.float32)) + x, tl.load(source + x, x < count), x < count)
"""


@pytest.fixture(autouse=True)
def _interpreted():
    with simulation.interpreted():
        yield


def copy(source, target, count, distance=4, aligned=False):
    """Each of two blocks copies four numbers. `source` and `target` are addresses."""
    values = [source, target, count, distance, 16 if aligned else 1]
    interpret(load_function("copy", SOURCE), values, blocks=2)


def test_a_sound_launch_passes():
    source = torch.arange(7.0)
    target = torch.zeros(7)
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
        copy(source.data_ptr() + 2, target.data_ptr(), 8)
    with pytest.raises(Fault, match="multiple of 16"):
        copy(source.data_ptr() + 4, target.data_ptr(), 8, aligned=True)


def test_races():
    source, target = torch.zeros(9), torch.zeros(8)
    copy(source.data_ptr(), source.data_ptr(), 8)
    with pytest.raises(Fault, match="race"):  # one reads what the other writes
        copy(source.data_ptr(), source.data_ptr() + 4, 8)
    with pytest.raises(Fault, match="race"):  # both write the same
        copy(source.data_ptr(), target.data_ptr(), 4, distance=0)


@pytest.mark.parametrize("tiles", [0, 2**31])
def test_a_wrong_grid(tiles):
    with pytest.raises(Fault, match="refuses the grid"):
        Function(None, None, [], True).bind((tiles, 1, 1), [])
