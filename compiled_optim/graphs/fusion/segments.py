"""Cuts a script into segments that Inductor compiles, and the steps that run between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from compiled_optim._torch import modes
from compiled_optim.graphs.script import Buffer, Launch, Op, Operand, map_operands, operands_in

# Inductor's time grows faster than its graph, so a longer run of operations is cut in pieces.
_LONGEST = 1000
# Their results hold native objects, or depend on grad mode.
_OPAQUE = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_thnn_fused", "_amp_", "_fused_")
# These overwrite their first argument, and take nothing from it but its shape.
_FILLS = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")


class Source(NamedTuple):
    """A segment as plain data. Its operands have numbers for buffers, and its operators names."""

    ops: tuple[Op, ...]
    sizes: tuple[int, ...]
    # Those that it fills first, and those among them that are needed afterwards.
    made: tuple[int, ...]
    kept: tuple[int, ...]
    # By how many bytes each misses the alignment of a GPU's vectors.
    misalignments: tuple[int, ...]


@dataclass
class Segment:
    ops: list[Op]
    # Those that a step before it has filled, and those that anything after it reads.
    filled: set[Buffer]
    needed: set[Buffer]

    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys(operand.buffer for operand in operands_in(self.ops))]

    def source(self) -> Source:
        buffers = self.buffers()
        numbers = {buffer: number for number, buffer in enumerate(buffers)}

        def numbered(operand: Operand) -> Operand:
            return replace(operand, buffer=numbers[operand.buffer])  # type: ignore[arg-type]

        ops = [
            Op(str(op.op), *map_operands(numbered, (op.args, op.kwargs, op.results, op.written)))
            for op in self.ops
        ]
        made = [buffer for buffer in buffers if buffer not in self.filled]
        return Source(
            tuple(op._replace(is_view=own.is_view) for op, own in zip(ops, self.ops, strict=True)),
            tuple(buffer.nbytes for buffer in buffers),
            tuple(numbers[buffer] for buffer in made),
            tuple(numbers[buffer] for buffer in made if buffer in self.needed),
            tuple(_misalignment(buffer) for buffer in buffers),
        )


def cut(steps: Sequence[Op | Launch], device: torch.device) -> list[Segment | Op | Launch]:
    pieces: list[list[Op] | Op | Launch] = []
    run: list[Op] = []
    written: set[Buffer] = set()
    length = 0
    for step in steps:
        is_fused = isinstance(step, Op) and _can_fuse(step, device)
        if isinstance(step, Op) and step.is_view:
            run += [step] * is_fused
        elif isinstance(step, Op) and (draw := _independent_draw(step, written)):
            pieces.append(draw)  # it goes ahead of the run, so the draws stay in their order
        elif isinstance(step, Op) and is_fused and length < _LONGEST:
            run.append(step)
            length += 1
        else:
            pieces += [run] * bool(length)
            run, length = ([step], 1) if isinstance(step, Op) and is_fused else ([], 0)
            pieces += [] if is_fused else [step]
        if isinstance(step, Op) and not step.is_view:
            written.update(operand.buffer for operand in operands_in(step))
    pieces += [run] * bool(length)
    return _with_lifetimes(pieces)


def _with_lifetimes(pieces: list[list[Op] | Op | Launch]) -> list[Segment | Op | Launch]:
    uses = [_buffers_used(piece) for piece in pieces]
    last = {buffer: index for index, used in enumerate(uses) for buffer in used}
    found: list[Segment | Op | Launch] = []
    seen: set[Buffer] = set()
    for index, (piece, used) in enumerate(zip(pieces, uses, strict=True)):
        if isinstance(piece, list):
            filled = {buffer for buffer in used if buffer in seen or not buffer.is_new}
            needed = {each for each in used if last[each] > index or each.storage is not None}
            # A view of what is made elsewhere is an input by itself.
            made = used - filled
            ops = [op for op in piece if not op.is_view or _buffers_of(op) <= made]
            found.append(Segment(ops, filled, needed))
        else:
            found.append(piece)
        seen |= used
    return found


def _buffers_of(step: Op | Launch) -> set[Buffer]:
    return {operand.buffer for operand in operands_in(step)}


def _buffers_used(piece: list[Op] | Op | Launch) -> set[Buffer]:
    steps = [op for op in piece if not op.is_view] if isinstance(piece, list) else [piece]
    return {buffer for step in steps for buffer in _buffers_of(step)}


def _can_fuse(step: Op, device: torch.device) -> bool:
    if step.is_engines or step.draws or step.op.namespace != "aten":
        return False
    if modes.facts_of(step.op).name.startswith(_OPAQUE) or (
        step.results is None and not step.written
    ):
        return False
    given = [*step.args, *step.kwargs.values(), step.results]
    has_objects = modes.tensors_in(given) or any(isinstance(x, torch.Generator) for x in given)
    return not has_objects and all(
        each.buffer.device == device and not (each.is_conj or each.is_neg or each.dtype.is_complex)
        for each in operands_in(step)
    )


def _independent_draw(step: Op, used: set[Buffer]) -> Op | None:
    """The step, if it draws random numbers into new memory and reads no tensor."""
    if not step.draws or step.is_engines:
        return None
    name, given = modes.facts_of(step.op).name, operands_in(step.args, step.kwargs)
    if name.endswith("_like") and len(given) == 1:
        return step._replace(args=(step.results, *step.args[1:]))
    is_fill = name in _FILLS and len(given) == 1 and given[0].buffer.is_new
    return step if not given or (is_fill and given[0].buffer not in used) else None


def _misalignment(buffer: Buffer) -> int:
    is_remote = buffer.storage is not None and buffer.device.type == "cuda"
    return buffer.storage.data_ptr() % 16 if is_remote else 0  # type: ignore[union-attr]
