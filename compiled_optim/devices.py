"""One record for each kind of device, with all in which they differ. Tuning goes here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    """How one kind of loop is cut into tiles. A GPU gives each tile one thread block."""

    # The most elements: in all, along the innermost axis, and along any other that is summed.
    size: int
    width: int
    height: int = 2**12
    # The elements that a thread block takes at a time along each of Inductor's axes, and its warps.
    blocks: tuple[tuple[str, int], ...] = ()
    warps: int = 0
    # For each thread, which leaves room for 16 warps on a multiprocessor. Without a limit, the
    # assembler spills some to fit more thread blocks.
    registers: int = 128
    # Whether a lane gets too many terms to add them in float32.
    adds_in_float64: bool = False
    # The axis along which `unaligned_blocks` are shorter, by default that of the longest block.
    halved: str | None = None

    @property
    def unaligned_blocks(self) -> dict[str, int]:
        """Without vectors each element takes registers for its address, so fewer go at a time."""
        blocks = dict(self.blocks)
        axis = self.halved or max(blocks, key=blocks.__getitem__)
        return blocks | {axis: blocks[axis] // 2}


def _on_gpu(size: int, width: int, height: int = 2**12, *, warps: int = 4, **blocks: int) -> Tiling:
    return Tiling(size, width, height, tuple(blocks.items()), warps)


@dataclass(eq=False)
class DeviceKind:
    # Why steps run eagerly there, or None if there are kernels.
    why_eager: str | None
    # From this many elements, a tensor gains nothing from lying beside others.
    large: int
    # The elements that go through all of an eager stage's operations together.
    piece: int
    # The most elements in a batch of matrices, unless one tensor alone has more.
    matrix_batch: int
    # Whether work is queued on torch.cuda's streams, which a graph may be capturing.
    has_streams: bool
    # Whether a copy from pinned host memory is queued without a wait.
    pins_memory: bool
    has_float64: bool
    # Whether it multiplies bf16 matrices itself, instead of imitating that.
    has_bf16: Callable[[torch.device], bool]
    # Rows with fewer elements get kernels without vectors.
    short_row: int
    # Stacks of these matrices, as in most convolutions, get kernels without inner loops.
    unrolled: tuple[tuple[int, int], ...]
    # By the kind of loop; see `backends.tiles.loops_of`. The stages that decide each tensor's
    # numbers have one tile for a tensor, in which they add up what its tiles have left of a sum.
    tilings: Mapping[str, Tiling]


CPU = DeviceKind(
    why_eager=None,
    large=2**18,
    piece=2**18,
    matrix_batch=2**22,
    has_streams=False,
    pins_memory=False,
    has_float64=True,
    has_bf16=lambda _: bool(torch.cpu.get_capabilities().get("avx512_bf16")),
    short_row=6,
    unrolled=((3, 3),),
    tilings={
        **dict.fromkeys(("tensor", "tensor_with_sums"), Tiling(2**18, 2**18)),
        **dict.fromkeys(("flat", "rows", "short_row_sum"), Tiling(2**12, 2**12)),
        "sum": Tiling(2**10, 2**10),
        "row_sum": Tiling(2**12, 2**12, adds_in_float64=True),
        "column_sum": Tiling(2**16, 2**10, 64),
        "short_column_sum": Tiling(2**12, 2**12, 64),
        # With 8-bit state a tile is one block wide: in the pass that writes it, and in the others.
        "blocks": Tiling(2**12, 64),
        **{f"blocks_{n}": Tiling(2**12, 64) for n in ("rows", "sum", "row_sum", "column_sum")},
    },
)
CUDA = DeviceKind(
    why_eager=None,
    large=2**19,
    piece=2**23,
    matrix_batch=2**26,
    has_streams=True,
    pins_memory=True,
    has_float64=True,
    has_bf16=lambda device: torch.cuda.get_device_capability(device) >= (8, 0),
    short_row=32,
    unrolled=(),
    tilings={
        "tensor": _on_gpu(1, 1, XBLOCK=1, warps=1),
        "tensor_with_sums": _on_gpu(2**14, 2**14, XBLOCK=1, R0_BLOCK=512),
        "flat": _on_gpu(2**11, 2**11, XBLOCK=1024),
        "rows": _on_gpu(2**12, 256, YBLOCK=8, XBLOCK=128),
        "sum": _on_gpu(2**12, 2**12, XBLOCK=1, R0_BLOCK=1024),
        "row_sum": _on_gpu(2**15, 2**12, XBLOCK=8, R0_BLOCK=128),
        "short_row_sum": _on_gpu(2**12, 2**12, XBLOCK=128, R0_BLOCK=4),
        "column_sum": _on_gpu(2**15, 128, 256, XBLOCK=128, R0_BLOCK=8),
        "short_column_sum": _on_gpu(2**12, 2**12, 128, XBLOCK=64, R0_BLOCK=4, warps=2),
        # Inductor takes a block of 8-bit state whole, whatever R0_BLOCK says.
        "blocks": _on_gpu(2**13, 64, XBLOCK=16, R0_BLOCK=64)._replace(halved="XBLOCK"),
        "blocks_rows": _on_gpu(2**12, 64, YBLOCK=32, XBLOCK=64),
        "blocks_sum": _on_gpu(2**12, 64, XBLOCK=1, R0_BLOCK=2048),
        "blocks_row_sum": _on_gpu(2**12, 64, XBLOCK=32, R0_BLOCK=64),
        "blocks_column_sum": _on_gpu(2**14, 64, 256, XBLOCK=64, R0_BLOCK=32),
    },
)
# torch calls an AMD GPU "cuda", and gives it the same streams.
ROCM = replace(CUDA, why_eager="there are no kernels for ROCm")
# Only what every accelerator has is counted on.
OTHER = replace(
    CUDA,
    why_eager="there are kernels only for the CPU and for CUDA",
    pins_memory=False,
    has_float64=False,
    has_bf16=lambda _: False,
)
KINDS = {"cpu": CPU, "cuda": ROCM if torch.version.hip else CUDA}


def kind_of(device: torch.device) -> DeviceKind:
    return KINDS.get(device.type, OTHER)


class Arithmetic(NamedTuple):
    """What a rule's program depends on of its device."""

    device_type: str
    # The dtype of the numbers that are one for a tensor, a group or the optimizer.
    widest: torch.dtype
    has_bf16: bool


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if kind_of(device).has_float64 else torch.float32


def arithmetic_of(device: torch.device) -> Arithmetic:
    return Arithmetic(device.type, widest_dtype(device), kind_of(device).has_bf16(device))
