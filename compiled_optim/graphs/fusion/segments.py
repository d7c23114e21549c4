"""Cuts a script into segments that Inductor compiles, and the steps that run between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from compiled_optim._torch import modes
from compiled_optim.graphs.operations.script import Buffer, Op, OpaqueCall, TensorRef, operands_in

# Inductor's time grows faster than its graph, so a longer run of operations is cut in pieces.
_LONGEST = 1000
# Their results hold native objects, or depend on grad mode.
_OPAQUE = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_thnn_fused", "_amp_", "_fused_")
# These overwrite their first argument, and take nothing from it but its shape.
_FILLS = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")


class SegmentSource(NamedTuple):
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
        return list(dict.fromkeys(operand.buffer for operand in operands_in(self.ops)))

    def source(self) -> SegmentSource:
        buffers = self.buffers()
        numbers = {buffer: number for number, buffer in enumerate(buffers)}

        def numbered(operand: TensorRef) -> TensorRef:
            return replace(operand, buffer=numbers[operand.buffer])  # type: ignore[arg-type]

        ops = []
        for original in self.ops:
            op = original.with_operands(numbered)
            ops.append(
                Op(str(op.op), op.args, op.kwargs, op.results, op.written, is_view=op.is_view)
            )
        made = [buffer for buffer in buffers if buffer not in self.filled]
        return SegmentSource(
            ops=tuple(ops),
            sizes=tuple(buffer.nbytes for buffer in buffers),
            made=tuple(numbers[buffer] for buffer in made),
            kept=tuple(numbers[buffer] for buffer in made if buffer in self.needed),
            misalignments=tuple(_misalignment(buffer) for buffer in buffers),
        )


def cut(steps: Sequence[Op | OpaqueCall], device: torch.device) -> list[Segment | Op | OpaqueCall]:
    """Join each run of steps that Inductor can fuse into a segment, and leave the others alone."""
    pieces: list[list[Op] | Op | OpaqueCall] = []
    run: list[Op] = []
    # The number of operations in the run that are not views.
    length = 0
    used: set[Buffer] = set()

    def end_run() -> None:
        nonlocal run, length
        if length:
            pieces.append(run)
        run = []
        length = 0

    for step in steps:
        if isinstance(step, OpaqueCall):
            end_run()
            pieces.append(step)
            continue
        is_fused = _can_fuse(step, device)
        if step.is_view:
            if is_fused:
                run.append(step)
            continue
        if draw := _independent_draw(step, used):
            pieces.append(draw)  # it goes ahead of the run, so the draws stay in their order
        elif is_fused:
            if length >= _LONGEST:
                end_run()
            run.append(step)
            length += 1
        else:
            end_run()
            pieces.append(step)
        used |= _buffers_of(step)
    end_run()
    return _with_lifetimes(pieces)


def _with_lifetimes(pieces: list[list[Op] | Op | OpaqueCall]) -> list[Segment | Op | OpaqueCall]:
    uses = [_buffers_used(piece) for piece in pieces]
    last = {buffer: index for index, used in enumerate(uses) for buffer in used}
    found: list[Segment | Op | OpaqueCall] = []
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


def _buffers_of(step: Op | OpaqueCall) -> set[Buffer]:
    return {operand.buffer for operand in operands_in(step)}


def _buffers_used(piece: list[Op] | Op | OpaqueCall) -> set[Buffer]:
    steps = [op for op in piece if not op.is_view] if isinstance(piece, list) else [piece]
    return {buffer for step in steps for buffer in _buffers_of(step)}


def _can_fuse(step: Op, device: torch.device) -> bool:
    if step.in_optimizer or step.draws or step.op.namespace != "aten":
        return False
    writes_nothing = step.results is None and not step.written
    if writes_nothing or modes.facts_of(step.op).name.startswith(_OPAQUE):
        return False
    inputs = [*step.args, *step.kwargs.values(), step.results]
    has_objects = modes.tensors_in(inputs) or any(isinstance(x, torch.Generator) for x in inputs)
    return not has_objects and all(
        each.buffer.device == device and not (each.is_conj or each.is_neg or each.dtype.is_complex)
        for each in operands_in(step)
    )


def _independent_draw(step: Op, used: set[Buffer]) -> Op | None:
    """The step, if it draws random numbers into new memory and reads no tensor."""
    if not step.draws or step.in_optimizer:
        return None
    name = modes.facts_of(step.op).name
    inputs = operands_in(step.args, step.kwargs)
    if name.endswith("_like") and len(inputs) == 1:
        return step._replace(args=(step.results, *step.args[1:]))
    is_fill = name in _FILLS and len(inputs) == 1 and inputs[0].buffer.is_new
    return step if not inputs or (is_fill and inputs[0].buffer not in used) else None


def _misalignment(buffer: Buffer) -> int:
    if buffer.storage is None or buffer.device.type != "cuda":
        return 0
    return buffer.storage.data_ptr() % 16
