"""Writes what torch.compile gets, a stage for one tile, and how to find that tile's arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from compiled_optim.compiler import blocks, noise
from compiled_optim.compiler.lowering import Stage
from compiled_optim.compiler.operands import POSITION, Operand, Ref, Role
from compiled_optim.compiler.states import BLOCK

from .tiles import Loops, varies

# A launch gets the addresses of these, and then one address for each operand. They hold each
# tile's tensor, and for each tensor its `Cut`, whether it has a gradient, and its group.
TABLES = ("owners", "cuts", "statuses", "groups")


class Pointer(NamedTuple):
    """An argument of the tile's function. An operand that is read and written has two."""

    operand: int
    dtype: torch.dtype
    # Whether its values follow each other along the innermost axis.
    is_run: bool


@dataclass(frozen=True)
class Source:
    """Stages that give equal sources share a kernel."""

    # This defines `kernel(*pointers, *sizes)`.
    text: str
    pointers: tuple[Pointer, ...]
    sizes: tuple[str, ...]
    # Names and expressions that lead from `tile` to the sizes, and to each operand's address,
    # `at0` and so on. They are valid in Python, Triton and, but for `//`, C++.
    lookups: tuple[tuple[str, str], ...]
    loops: Loops
    # Whether a tile is a whole tensor, of which it decides the numbers.
    is_per_tensor: bool

    @property
    def is_vectorised(self) -> bool:
        """Vector code for a tensor's numbers is no faster, and slow to build."""
        return not (self.is_per_tensor or self.loops.is_short)

    @property
    def parameters(self) -> list[str]:
        count = len({pointer.operand for pointer in self.pointers})
        return [*TABLES, *(f"operand{index}" for index in range(count))]

    def function(
        self,
        load: Callable[..., Any],
        store: Callable[..., Any],
        hold: Callable[..., Any] = torch.clone,
        is_on_gpu: bool = False,
    ) -> Callable[..., None]:
        """`hold` keeps a value in memory or registers, so that it is computed once."""
        in_tile = {
            "largest": _largest_on_gpu if is_on_gpu else lambda value: value.amax(-1, keepdim=True),
            "spread": lambda value, like: hold(value),
            "held": hold,
            "root": _root_on_gpu if is_on_gpu else blocks.root.__wrapped__,  # type: ignore[attr-defined]
        }
        prefix = blocks.__name__.replace(".", "_")  # as FX names them
        functions = {f"{prefix}_{name}": function for name, function in in_tile.items()}
        return define(self.text, "kernel", load=load, store=store, **functions)


def _largest_on_gpu(magnitudes: torch.Tensor) -> torch.Tensor:
    """Their bits order as they do, and need no test for NaN."""
    return magnitudes.view(torch.int32).amax(-1, keepdim=True).view(torch.float32)


def _root_on_gpu(value: torch.Tensor, power: int) -> torch.Tensor:
    """There an inverse root is one instruction, and an exact root about ten."""
    fourth = value.rsqrt().rsqrt()
    return fourth.rsqrt().rsqrt().square() if power == 8 else fourth


def define(text: str, name: str, **names: Any) -> Any:
    """Run generated code, and return what it calls `name`."""
    namespace = {
        "torch": torch,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        **names,
    }
    exec(text, namespace)
    return namespace[name]


def operands_of(stage: Stage) -> list[Operand]:
    """Those that are in memory, in the order in which a launch gets their addresses."""
    return [each for each in dict.fromkeys((*stage.inputs, *stage.outputs)) if each.ref != POSITION]


def _is_in_table(stage: Stage, ref: Ref) -> bool:
    """Whether a launch gets a row of addresses for it, one for each tensor, and not a vector."""
    is_term = ref.role is Role.SHARED and ref in dict(stage.outputs)
    return ref.is_addressed or ref.role is Role.SUM or is_term


@functools.cache
def source_of(stage: Stage, loops: Loops) -> Source:
    return _Writer(stage, loops).finish()


class _Writer:
    """Writes the source of one stage. Reading or writing an operand adds the lookups it needs."""

    def __init__(self, stage: Stage, loops: Loops) -> None:
        self._stage = stage
        self._loops = loops
        self._axes = range(len(loops.axes))
        self._operands = operands_of(stage)
        self._pointers: list[Pointer] = []
        self._sizes: dict[str, None] = {}
        is_active = "1" if stage.scope == "tensor" else "read8(statuses, tensor)"
        self._lookups = {"tensor": "read32(owners, tile)", "is_active": is_active}

    def finish(self) -> Source:
        stage, loops = self._stage, self._loops
        self._locate_tile()
        lines = []
        if any(ref.unit == "block" for ref, _ in stage.outputs) and not loops.fixed:
            # Knowing this, a GPU keeps the block in registers while it finds its scale.
            lines.append(f"if {self._size(f'size{self._axes[-1]}')} > {BLOCK}: raise ValueError")
        lines += [f"results = forward(None, {', '.join(map(self._read, stage.inputs))})"]
        # Inductor puts a sum into the loop of the stores before it, but not of those after it.
        outputs = sorted(enumerate(stage.outputs), key=lambda item: item[1].ref.role is Role.SUM)
        lines += [self._write(operand, f"results[{i}]") for i, operand in outputs]
        names = [*(f"memory{index}" for index in range(len(self._pointers))), *self._sizes]
        text = stage.code + "\n" + "\n    ".join([f"def kernel({', '.join(names)}):", *lines])
        # Which dimensions an axis joins is nothing to the kernel.
        loops = loops._replace(axes=((),) * len(loops.axes))
        return Source(
            text=text,
            pointers=tuple(self._pointers),
            sizes=tuple(self._sizes),
            lookups=tuple(self._lookups.items()),
            loops=loops,
            is_per_tensor=stage.scope == "tensor",
        )

    def _locate_tile(self) -> None:
        """Add the lookups that lead from a tile's number to its start and size along each axis."""
        rank = len(self._axes)
        found = self._lookups

        def field(index: int) -> str:
            return f"read64(cuts, tensor * {1 + 3 * rank} + {index})"

        number = f"(tile - narrow({field(0)}))"
        for axis in reversed(self._axes):
            found[f"extent{axis}"] = field(1 + axis)
            found[f"length{axis}"] = field(1 + rank + axis)
            found[f"count{axis}"] = f"narrow({field(1 + 2 * rank + axis)})"
            found[f"index{axis}"] = f"{number} % count{axis}" if axis else number
            found[f"start{axis}"] = f"index{axis} * length{axis}"
            if noise.is_sample(self._stage):
                later = f"(index{axis} - least(index{axis}, {noise.FIRST_RUNS}))"
                found[f"start{axis}"] += f" + {later} * {(noise.RUNS_APART - 1) * noise.RUN}"
            found[f"size{axis}"] = f"narrow(least(length{axis}, extent{axis} - start{axis}))"
            number += f" // count{axis}"

    def _position(self) -> str:
        """An expression for the index of each of the tile's elements in its tensor's memory."""
        # Triton's sum is as wide as its terms, whatever dtype the function asks for.
        self._lookups["position"] = f"narrow({self._offset(POSITION)})"
        value = self._size("position")
        for axis in self._axes:
            inner_axes = self._axes[axis + 1 :]
            pitch = self._pitch(inner_axes)
            self._lookups[f"narrow_{pitch}"] = f"narrow({pitch})"
            stride = self._size(f"narrow_{pitch}") if inner_axes else "1"
            size = self._size(f"size{axis}")
            shape = "-1" + ", 1" * len(inner_axes)
            steps = f"torch.arange({size}, dtype=torch.int32, device=memory0.device)"
            value += f" + {steps}.view([{shape}]) * {stride}"
        return value

    def _read(self, operand: Operand) -> str:
        ref = operand.ref
        if ref == POSITION:
            return self._position()
        value = f"load({self._memory(operand, False)}, {self._shape(ref)})"
        if ref.role is Role.SUM and self._stage.scope == "tensor":
            value += f".{'amax' if ref.is_max else 'sum'}(0, keepdim=True)"
        return value

    def _write(self, operand: Operand, value: str) -> str:
        ref, summed = operand.ref, self._loops.summed
        if ref.role is Role.SUM and summed:
            # Without vectors, a tile's terms would all meet in one float32.
            is_long = self._loops.is_short and len(summed) > 1
            is_long |= self._loops.tiling.adds_in_float64
            if ref.is_max:
                reduce = "amax"
            elif is_long:
                reduce = "double().sum"
            else:
                reduce = "sum"
            value += f".{reduce}({summed}, keepdim=True)"
        value += f".expand({self._shape(ref)}).to({operand.dtype})"
        return f"store({self._memory(operand, True)}, {value})"

    def _memory(self, operand: Operand, is_written: bool) -> str:
        """Add a pointer to the operand, and return the text of that pointer and its strides."""
        ref, dtype = operand
        index = self._operands.index(operand)
        if _is_in_table(self._stage, ref):
            place = f"read64(operand{index}, tensor) + {self._offset(ref)}"
            if is_written and ref.role is Role.SUM and self._loops.summed:
                # The tiles that share a sum each leave their own part, one after another.
                part = "0"
                for axis in self._loops.summed:
                    part = f"({part} * count{axis} + index{axis})"
                place += f" + {part} * {self._pitch(self._own_axes(ref))}"
            address = f"({place}) * {dtype.itemsize}"
        else:
            place = {"tensor": "tensor", "group": "read64(groups, tensor)", "all": "0"}[ref.unit]
            address = f"operand{index} + {place} * {dtype.itemsize}"
        self._lookups[f"at{index}"] = address
        is_run = self._axes[-1] in self._own_axes(ref)
        self._pointers.append(Pointer(index, dtype, is_run))
        return f"memory{len(self._pointers) - 1}, [{', '.join(self._strides(ref))}]"

    def _own_axes(self, ref: Ref) -> list[int]:
        """The axes along which the operand's values vary."""
        axes = self._loops.axes
        return [a for a in self._axes if axes[a] and varies(self._stage, ref, axes[a][0])]

    def _offset(self, ref: Ref) -> str:
        own = self._own_axes(ref)
        terms = [f"start{axis} * {self._pitch(own[i + 1 :], ref)}" for i, axis in enumerate(own)]
        if ref.unit == "block":
            terms.append(f"index{self._axes[-1]}")
        return " + ".join(terms) or "0"

    def _strides(self, ref: Ref) -> list[str]:
        own = self._own_axes(ref)
        strides = ["0"] * len(self._axes)
        for place, axis in enumerate(own):
            is_last = axis == own[-1] and (ref.unit != "block" or self._loops.is_blocks)
            strides[axis] = "1" if is_last else self._size(self._pitch(own[place + 1 :], ref))
        return strides

    def _pitch(self, inner: Sequence[int], ref: Ref | None = None) -> str:
        """The name of a lookup for the product of the extents of the `inner` axes.

        As Inductor does not know that it is a product, it gives every operand the same loops.
        """
        name = "pitch" + "".join(map(str, inner))
        factors = [f"extent{axis}" for axis in inner]
        if ref is not None and ref.unit == "block":
            name = f"{name}_blocks"
            factors = [*factors, f"count{self._axes[-1]}"]
        self._lookups[name] = " * ".join(factors) or "1"
        return name

    def _shape(self, ref: Ref) -> str:
        own = self._own_axes(ref)
        return f"[{', '.join(self._size(f'size{a}') if a in own else '1' for a in self._axes)}]"

    def _size(self, name: str) -> str:
        """The text by which the kernel reads a size: a constant, or the length of an argument."""
        axes = [int(axis) for axis in name if axis.isdigit()]
        if self._loops.fixed and axes and 0 not in axes:
            return str(math.prod(self._loops.fixed[axis - 1] for axis in axes))
        self._sizes[name] = None
        return f"{name}.shape[0]"
