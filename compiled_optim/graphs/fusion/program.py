"""A compiled update: Inductor's kernels, the optimizers' own, and whatever runs between them."""

import ctypes
import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compiled_optim._torch import cuda, modes, private
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.operations.script import (
    Buffer,
    Op,
    OpaqueCall,
    TensorRef,
    map_operands,
    operands_in,
)
from compiled_optim.graphs.replay.arena import Arena
from compiled_optim.graphs.replay.cuda_graph import CudaGraph
from compiled_optim.graphs.replay.rehearsal import bind
from compiled_optim.kernels.build_queue import BuildQueue, CompileError
from compiled_optim.kernels.launch import load_library
from compiled_optim.kernels.store import Entry, Store
from compiled_optim.kernels.target import key_of, target_of

from .check import SegmentCheck
from .job import Code, FusionJob, KernelCall
from .segments import Segment, cut

_FusedStep = KernelCall | Op | OpaqueCall

_ENTRY_SOURCES = (
    "_torch/inductor_wrapper.py",
    "_torch/whole_graphs.py",
    "graphs/fusion/functions.py",
    "graphs/fusion/job.py",
    "graphs/operations/script.py",
)
# The worker that builds the optimizers' kernels has Inductor set up for tiles, so this is another.
_build_queue = BuildQueue()
if os.name == "posix":
    os.register_at_fork(after_in_child=_build_queue.reset)


class _StepGroup(NamedTuple):
    steps: list[_FusedStep]
    # What they are compiled from, if they are.
    segment: Segment | None


class _NativeStep(NamedTuple):
    """A step that native code can take. It keeps alive what its cells point at."""

    function: int
    cells: Any
    kept: Any = None


class FusedProgram:
    """Making one fetches or builds its kernels. Its first replay checks them, and binds them."""

    def __init__(
        self,
        steps: Sequence[Op | OpaqueCall],
        device: torch.device,
        generators: Iterable[torch.Generator],
        name: str,
    ) -> None:
        self._device = device
        self._generators = generators
        self._name = name
        pieces = cut(steps, device)
        sources = {id(each): each.source() for each in pieces if isinstance(each, Segment)}
        distinct = {repr(source): source for source in sources.values()}
        threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._key = key_of(target_of(device), _code_version(), threads, list(distinct))
        self._entry = self._fetch(FusionJob(tuple(distinct.values()), threads))
        codes = dict(zip(distinct, pickle.loads(self._entry.binaries["codes"]), strict=True))
        self._pieces: list[_StepGroup] = []
        for piece in pieces:
            if isinstance(piece, Segment):
                code = codes[repr(sources[id(piece)])]
                self._pieces.append(_StepGroup(_steps_of(code, piece, device), piece))
            else:
                self._pieces.append(_StepGroup([piece], None))
        self._load()
        self._arena: Arena | None = None
        self._graph: CudaGraph | None = None
        self._replay: Callable[[], object] | None = None

    def replay(self) -> None:
        if self._replay is None:
            with private.undisturbed():
                self._first_replay()
        else:
            self._replay()

    def auditing(self, recording: Recording) -> AbstractContextManager[None]:
        if self._graph is not None:
            return self._graph.auditing(recording)
        if self._arena is not None:
            self._arena.release()
        return nullcontext()

    def _fetch(self, job: FusionJob) -> Entry:
        try:
            _build_queue.submit(self._key, job, target_of(self._device), f"{self._name}()")
            _build_queue.wait([self._key])
            entry, self._is_checked = _build_queue.take(self._key)
        except CompileError as error:
            raise CompileError(f"{self._name}() cannot be compiled: {error}") from None
        finally:
            _build_queue.cancel([self._key])
            _build_queue.forget(self._key)
        return entry

    def _load(self) -> None:
        meta, binaries = self._entry
        if self._device.type == "cpu":
            self._library = load_library(binaries["library"])
            self._library.run.restype = ctypes.c_char_p
        else:
            self._functions = {
                key: cuda.Function(binaries[key], name, threads, shared, self._device)
                for key, (name, threads, shared) in meta["blocks"].items()
            }

    def _first_replay(self) -> None:
        """It takes the segments one by one, and checks new code against the recording."""
        arena = self._new_arena()
        difference = None
        for steps, segment in self._pieces:
            check = None
            if segment is not None and not self._is_checked:
                check = SegmentCheck(segment, arena.tensor, self._device)
            self._bind(steps, arena)()
            if check is not None:
                difference = check.difference() or difference
        if not self._is_checked:
            Store.open().conclude(self._key, passed=difference is None)
        if difference is not None:
            raise CompileError(
                f"{self._name}() cannot be compiled: Inductor's code differs from the recording in "
                f"{difference}. This call has taken its step with the recording's results"
            )
        steps = [step for piece in self._pieces for step in piece.steps]
        if self._device.type == "cpu":
            self._arena = arena
            self._replay = self._bind(steps, arena)
            return
        del arena
        self._graph = CudaGraph(self._device, self._generators)
        with self._graph.capturing():
            self._bind(steps, self._new_arena())()
        self._replay = self._graph.replay

    def _new_arena(self) -> Arena:
        uses: list[list[TensorRef]] = []
        for steps, segment in self._pieces:
            uses += map(operands_in, steps)
            # The check reads them after the segment's last step.
            uses.append([x for x in operands_in(steps) if segment and x.buffer in segment.needed])
        return Arena(uses, self._device)

    def _bind(self, steps: Sequence[_FusedStep], arena: Arena) -> Callable[[], object]:
        bound = [self._bind_step(step, arena) for step in steps]
        calls: list[Any] = []
        for is_native, group in groupby(bound, lambda each: isinstance(each, _NativeStep)):
            if is_native:
                calls.append(_NativeRun(self._library, list(group)))
            else:
                calls += group
        is_all_native = len(calls) == 1 and isinstance(calls[0], _NativeRun)
        return calls[0] if is_all_native else partial(_run_all, calls)

    def _bind_step(self, step: _FusedStep, arena: Arena) -> Any:
        if isinstance(step, KernelCall):
            values = map_operands(lambda operand: arena.tensor(operand).data_ptr(), step.args)
            if self._device.type == "cuda":
                return self._functions[step.name].bind(step.grid, values)
            return self._native(step.name, values)
        if self._device.type == "cpu" and (native := self._bind_natively(step, arena)):
            return native
        return bind(step, arena.tensor)

    def _bind_natively(self, step: Op | OpaqueCall, arena: Arena) -> _NativeStep | None:
        """An optimizer's kernel or a matrix product as a native step, or else None."""
        if isinstance(step, OpaqueCall):
            call: Any = step.run
            if not isinstance(getattr(call, "func", None), ctypes._CFuncPtr):  # type: ignore[attr-defined]
                return None
            tiles, is_threaded, cells = call.args
            values = _address(call.func), tiles.value, is_threaded.value, ctypes.addressof(cells)
            return self._native("launch", values, call)
        name = str(step.op).removeprefix("aten.").removesuffix(".out")
        is_plain = all(value == 1 for key, value in step.kwargs.items() if key != "out")
        takes_only_tensors = len(operands_in(step.args)) >= len(step.args)
        if not (name in ("mm", "bmm", "addmm") and is_plain and takes_only_tensors):
            return None
        tensors = list(map(arena.tensor, (step.kwargs["out"], *step.args)))
        return self._native(name, list(map(private.native_handle, tensors)), tensors)

    def _native(self, name: str, values: Sequence[int], kept: Any = None) -> _NativeStep:
        function = _address(getattr(self._library, f"call_{name}"))
        return _NativeStep(function, (ctypes.c_int64 * len(values))(*values), kept)


class _NativeRun:
    """Steps that one call takes, with no Python between them."""

    def __init__(self, library: ctypes.CDLL, steps: list[_NativeStep]) -> None:
        self._steps = steps
        pairs = [x for step in steps for x in (step.function, ctypes.addressof(step.cells))]
        table = (ctypes.c_int64 * len(pairs))(*pairs)
        self._run = partial(library.run, ctypes.c_int64(len(steps)), table)

    def __call__(self) -> None:
        if error := self._run():
            raise RuntimeError(f"a compiled update has failed: {error.decode().splitlines()[0]}")


def _run_all(calls: list[Callable[[], object]]) -> None:
    with modes.without_autocast():
        for call in calls:
            call()


def _steps_of(code: Code, segment: Segment, device: torch.device) -> list[_FusedStep]:
    """A segment's stored steps, with real buffers and operators for their numbers and names."""
    buffers = segment.buffers()
    buffers += [Buffer(size, device) for size in code.sizes[len(buffers) :]]

    def placed(operand: TensorRef) -> TensorRef:
        return replace(operand, buffer=buffers[operand.buffer])  # type: ignore[call-overload]

    steps: list[_FusedStep] = []
    for step in code.steps:
        if isinstance(step, KernelCall):
            steps.append(step._replace(args=map_operands(placed, step.args)))
        else:
            steps.append(step.with_operands(placed)._replace(op=modes.operator_named(step.op)))
    return steps


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _code_version() -> str:
    """A digest of all of ours that shapes an entry, or whose classes an entry has pickled."""
    package = Path(__file__).parents[2]
    contents = b"".join((package / name).read_bytes() for name in _ENTRY_SOURCES)
    return hashlib.sha256(contents).hexdigest()
