"""The ways to capture a call: the one part in which CUDA, a rehearsal and `compile=True` differ."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from compiled_optim._torch import cuda, graphs, modes, parallel
from compiled_optim.core.in_backward import hooked_optimizers
from compiled_optim.graphs.engines import params_of_all
from compiled_optim.graphs.fusion.program import FusedProgram
from compiled_optim.graphs.observing import tensor_tracker
from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.operations.interception import intercepting
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.operations.script import Script
from compiled_optim.graphs.operations.signature import describe_difference
from compiled_optim.graphs.replay.cuda_graph import CudaGraph, on_stream
from compiled_optim.graphs.replay.rehearsal import Rehearsal

MOST_COMPILED = 20_000


class Capture(Protocol):
    """One capture of one call."""

    replay: Callable[[], object]
    # Whether capturing has also done the work.
    has_run: bool

    def capturing(self) -> AbstractContextManager[None]:
        """The block in which the function is called."""

    def difference(self) -> str | None:
        """How that call has differed from the observed one."""

    def finish(self, outputs: list[Tensor]) -> None:
        """Get ready to replay. `outputs` are the tensors that the call has left."""

    def auditing(self, recording: Recording) -> AbstractContextManager[None]:
        """A block in which a real call may use the memory that replays need only while they run."""


class ScriptBackend:
    """Makes a script of a call's operations, which is replayed one by one or compiled."""

    # Whether a graph holds only the operations that a recording sees.
    must_see_all = True

    def __init__(self, device: torch.device, compile: bool, name: str) -> None:
        self.device = device
        self._compile = compile
        self._name = name

    def warming_up(self, params: Iterable[Tensor]) -> AbstractContextManager[None]:
        """A block for a real call before the capture."""
        return nullcontext()

    def unrecorded(self) -> AbstractContextManager[None]:
        """Inside that, a block for a call that is not watched."""
        return modes.as_a_capture_sees_it()

    def obstacles(self, observation: Observation) -> list[str]:
        """Why it could not capture the call, beside what the call's own checks have found."""
        count = len(observation.signature)
        if not self._compile or count <= MOST_COMPILED:
            return []
        return [
            f"it has {count:,} operations, and compile=True takes at most {MOST_COMPILED:,}. "
            "Graph the body of its loop, or leave out compile=True."
        ]

    def begin(self, observation: Observation, recording: Recording) -> Capture:
        return _ScriptedCapture(observation, recording, self._compile, self._name)


class _ScriptedCapture:
    replay: Callable[[], object]
    has_run = True

    def __init__(self, observation: Observation, recording: Recording, compile: bool, name: str):
        self._device = observation.device
        self._compile = compile
        self._name = name
        self._generators = observation.generators
        steps_in_backward = any(each in observation.steps for each in hooked_optimizers())
        weights = None if steps_in_backward else params_of_all(observation.steps)
        self._script: Any = Script(self._device, weights)
        self._recording: Any = recording
        recording.script = self._script

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with cuda.rehearsing(self._script.add_launch), intercepting(self._recording):
            yield
        self._script.finish()

    def difference(self) -> str | None:
        if self._script.frees_memory():  # `finish` refuses that, which says more
            return None
        difference = self._recording.difference()
        return describe_difference(difference) if difference else self._script.cause

    def finish(self, outputs: list[Tensor]) -> None:
        steps = self._script.steps(outputs)
        self._script = self._recording = None
        self._program: FusedProgram | Rehearsal
        if self._compile:
            self._program = FusedProgram(steps, self._device, self._generators, self._name)
        else:
            self._program = Rehearsal(steps, self._device)
        self.replay = self._program.replay

    def auditing(self, recording: Recording) -> AbstractContextManager[None]:
        return self._program.auditing(recording)


class CudaBackend(ScriptBackend):
    """Captures the function itself, so the graph also holds kernels that pass torch by.

    It warms up on a side stream. A weight's gradient is accumulated on the stream that was current
    when its AccumulateGrad node was made, and the default stream cannot be captured. The node
    lives as long as something holds it: DDP, or a loss that still has its history.
    """

    must_see_all = False

    def __init__(self, device: torch.device, compile: bool, name: str) -> None:
        super().__init__(device, compile, name)
        self._stream = torch.cuda.Stream(device)
        # Compiled code that runs graphs of its own is captured as the eager code that it is from.
        self._captures_compiled_code = True
        self._is_tied = False

    @contextmanager
    def warming_up(self, params: Iterable[Tensor]) -> Iterator[None]:
        streams: set[torch.cuda.Stream] = set()
        with on_stream(self._stream), ExitStack() as hooks:
            with torch.inference_mode(False), torch.enable_grad():
                nodes = [get_gradient_edge(p).node for p in params if p.requires_grad and p.is_leaf]
            for node in nodes:
                hooks.enter_context(
                    node.register_prehook(partial(tensor_tracker.note_stream, streams))
                )
            yield
            is_tied = torch.cuda.default_stream() in streams
        self._is_tied = is_tied and not parallel.overrides_stale_streams()

    def obstacles(self, observation: Observation) -> list[str]:
        return [_TIED] if self._is_tied else []

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        before = graphs.compilers_graph_runs(self.device)
        with modes.as_a_capture_sees_it(self._captures_compiled_code), modes.PlainMode():
            yield
        self._captures_compiled_code &= graphs.compilers_graph_runs(self.device) == before

    def begin(self, observation: Observation, recording: Recording) -> Capture:
        if observation.has_compiled_code and self._captures_compiled_code:
            return _CudaCapture(observation, self.unrecorded(), recording=None)
        return _CudaCapture(observation, intercepting(recording), recording)


class _CudaCapture:
    has_run = False

    def __init__(self, observation: Observation, inside: Any, recording: Recording | None) -> None:
        self._graph = CudaGraph(observation.device, observation.generators)
        self._inside = inside
        self._recording = recording
        self.replay = self._graph.replay
        self.auditing = self._graph.auditing
        # Freeing memory that has crossed streams records an event, which a capture forbids asking
        # about. So what the call replaces lives until the capture has ended.
        grads = [param.grad for param in observation.gradients.assigned]
        self._replaced: object = grads, observation.outcome.written_places()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._graph.capturing(), self._inside:
            yield

    def difference(self) -> str | None:
        difference = self._recording and self._recording.difference()
        return describe_difference(difference) if difference else None

    def finish(self, outputs: list[Tensor]) -> None:
        self._inside = self._recording = self._replaced = None


_TIED = (
    "it has gradients that are tied to the default CUDA stream, which a graph cannot capture. If "
    "the model is under DDP, build DistributedDataParallel(...) inside "
    "`with torch.cuda.stream(torch.cuda.Stream()):`, with torch.cuda.synchronize() before and "
    "after. Otherwise delete or detach the losses and outputs of earlier forward passes."
)


def backend_for(
    device: torch.device, rehearse: bool, compile: bool, name: str
) -> ScriptBackend | None:
    """None where the work is done without a graph."""
    if device.type == "cuda" and not compile:
        return CudaBackend(device, compile, name)
    if device.type == "cuda" or (device.type == "cpu" and (rehearse or compile)):
        return ScriptBackend(device, compile, name)
    return None
