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
from compiled_optim.graphs.arena import Arena
from compiled_optim.graphs.cuda_graph import CudaGraph
from compiled_optim.graphs.recording import Recording
from compiled_optim.graphs.rehearsal import bind
from compiled_optim.graphs.script import Buffer, Launch, Op, Operand, map_operands, operands_in
from compiled_optim.kernels.build_queue import BuildQueue, CompileError
from compiled_optim.kernels.launch import load_library
from compiled_optim.kernels.store import Entry, Store
from compiled_optim.kernels.target import key_of, target_of

from .check import Reference
from .job import Code, Job, KernelCall
from .segments import Segment, cut

Step = KernelCall | Op | Launch
# The worker that builds the optimizers' kernels has Inductor set up for tiles, so this is another.
_build_queue = BuildQueue()
if os.name == "posix":
    os.register_at_fork(after_in_child=_build_queue.reset)


class _Part(NamedTuple):
    steps: list[Step]
    # What they are compiled from, if they are.
    segment: Segment | None


class _Native(NamedTuple):
    """A step that native code can take. It keeps alive what its cells point at."""

    function: int
    cells: Any
    kept: Any = None


class Program:
    def __init__(
        self,
        steps: Sequence[Op | Launch],
        device: torch.device,
        generators: Iterable[torch.Generator],
        name: str,
    ) -> None:
        self._device, self._generators, self._name = device, generators, name
        pieces = cut(steps, device)
        sources = {id(each): each.source() for each in pieces if isinstance(each, Segment)}
        distinct = {repr(source): source for source in sources.values()}
        threads = torch.get_num_threads() if device.type == "cpu" else 1
        self._key = key_of(target_of(device), _code_version(), threads, [*distinct])
        self._entry = self._fetch(Job(tuple(distinct.values()), threads))
        codes = dict(zip(distinct, pickle.loads(self._entry.binaries["codes"]), strict=True))
        self._parts = [
            _Part(_steps_of(codes[repr(sources[id(each)])], each, device), each)
            if isinstance(each, Segment)
            else _Part([each], None)
            for each in pieces
        ]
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

    def _fetch(self, job: Job) -> Entry:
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
        arena, difference = self._new_arena(), None
        for steps, segment in self._parts:
            is_checked = segment is None or self._is_checked
            reference = None if is_checked else Reference(segment, arena.tensor, self._device)  # type: ignore[arg-type]
            self._bind(steps, arena)()
            difference = (reference and reference.difference()) or difference
        if not self._is_checked:
            Store.open().conclude(self._key, passed=difference is None)
        if difference is not None:
            raise CompileError(
                f"{self._name}() cannot be compiled: Inductor's code differs from the recording in "
                f"{difference}. This call has taken its step with the recording's results"
            )
        steps = [step for part in self._parts for step in part.steps]
        if self._device.type == "cpu":
            self._arena, self._replay = arena, self._bind(steps, arena)
            return
        del arena
        self._graph = CudaGraph(self._device, self._generators)
        with self._graph.capturing():
            self._bind(steps, self._new_arena())()
        self._replay = self._graph.replay

    def _new_arena(self) -> Arena:
        uses: list[list[Operand]] = []
        for steps, segment in self._parts:
            uses += map(operands_in, steps)
            # The check reads them after the segment's last step.
            uses.append([x for x in operands_in(steps) if segment and x.buffer in segment.needed])
        return Arena(uses, self._device)

    def _bind(self, steps: Sequence[Step], arena: Arena) -> Callable[[], object]:
        bound = [self._bind_step(step, arena) for step in steps]
        calls: list[Any] = []
        for is_native, group in groupby(bound, lambda each: isinstance(each, _Native)):
            run = [*group]
            calls += [_NativeRun(self._library, run)] if is_native else run
        is_all_native = len(calls) == 1 and isinstance(calls[0], _NativeRun)
        return calls[0] if is_all_native else partial(_run_all, calls)

    def _bind_step(self, step: Step, arena: Arena) -> Any:
        if isinstance(step, KernelCall):
            values = map_operands(lambda operand: arena.tensor(operand).data_ptr(), step.args)
            if self._device.type == "cuda":
                return self._functions[step.name].bind(step.grid, values)
            return self._native(step.name, values)
        if self._device.type == "cpu" and (native := self._bind_natively(step, arena)):
            return native
        return bind(step, arena.tensor)

    def _bind_natively(self, step: Op | Launch, arena: Arena) -> _Native | None:
        if isinstance(step, Launch):
            call: Any = step.run
            if not isinstance(getattr(call, "func", None), ctypes._CFuncPtr):  # type: ignore[attr-defined]
                return None
            tiles, is_threaded, cells = call.args
            values = _address(call.func), tiles.value, is_threaded.value, ctypes.addressof(cells)
            return self._native("launch", values, call)
        name = str(step.op).removeprefix("aten.").removesuffix(".out")
        is_plain = all(value == 1 for key, value in step.kwargs.items() if key != "out")
        if (
            name not in ("mm", "bmm", "addmm")
            or not is_plain
            or len(operands_in(step.args)) < len(step.args)
        ):
            return None
        tensors = [*map(arena.tensor, (step.kwargs["out"], *step.args))]
        return self._native(name, [*map(private.native_handle, tensors)], tensors)

    def _native(self, name: str, values: Sequence[int], kept: Any = None) -> _Native:
        function = _address(getattr(self._library, f"call_{name}"))
        return _Native(function, (ctypes.c_int64 * len(values))(*values), kept)


class _NativeRun:
    """Steps that one call takes, with no Python between them."""

    def __init__(self, library: ctypes.CDLL, steps: list[_Native]) -> None:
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


def _steps_of(code: Code, segment: Segment, device: torch.device) -> list[Step]:
    buffers = segment.buffers()
    buffers += [Buffer(size, device) for size in code.sizes[len(buffers) :]]

    def placed(operand: Operand) -> Operand:
        return replace(operand, buffer=buffers[operand.buffer])  # type: ignore[call-overload]

    return [
        step._replace(args=map_operands(placed, step.args))
        if isinstance(step, KernelCall)
        else Op(modes.operator_named(step.op), *map_operands(placed, step[1:5]))
        for step in code.steps
    ]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _code_version() -> str:
    """A digest of all of ours that shapes an entry."""
    here = Path(__file__).parent
    files = [
        here / "functions.py",
        here / "job.py",
        Path(modes.__file__).with_name("whole_graphs.py"),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
