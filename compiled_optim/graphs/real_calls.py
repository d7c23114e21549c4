"""The ways in which a call runs without a graph: watched, to warm up, or plainly."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from . import devices, inputs, outcome, recorders, templates
from .inputs import Call, Inputs
from .observation import Observation
from .obstacles import Checks
from .options import Options
from .recorders import Recorder
from .runs import Run
from .templates import Parts

Function = Callable[..., Any]


class RealCalls:
    """In each method, `seen` is what an earlier call has shown."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._recorders: dict[torch.device, Recorder | None] = {}

    def recorder(self, device: torch.device) -> Recorder | None:
        if device not in self._recorders:
            rehearse, compile = self._options.rehearse, self._options.compile
            self._recorders[device] = recorders.recorder_for(device, rehearse, compile, self._name)
        return self._recorders[device]

    def watch_as_given(
        self, function: Function, call: Call, seen: Observation | None
    ) -> Observation:
        """Until it is known what a call writes, only the caller's own tensors are safe to use."""
        return self._watch(function, *_run_as_given(function, call, seen), known=[])

    def watch_on_copies(
        self, function: Function, call: Call, parts: Parts, seen: Observation
    ) -> Observation:
        run = Run(call, seen.inputs, parts, seen.inputs.copies(parts, seen.device))
        return self._watch(function, run, seen.device, seen.footprint.tensors)

    def warm_up(self, function: Function, call: Call, parts: Parts, seen: Observation) -> Any:
        recorder = self.recorder(seen.device)
        assert recorder is not None
        run = Run(call, seen.inputs, parts, seen.inputs.copies(parts, seen.device))
        with recorder.warming_up(seen.footprint.tensors), recorder.unrecorded():
            result = run.start(function)
        return run.conclude(result, seen.outcome, seen.changed_inputs)[0]

    def run_plainly(self, function: Function, call: Call, seen: Observation | None) -> Any:
        if seen is not None and seen.device.type == "cpu" and not self.recorder(seen.device):
            return function(*call[0], **dict(call[1]))
        run, device = _run_as_given(function, call, seen)
        recorder = self.recorder(device)
        with recorder.warming_up([]) if recorder else nullcontext():
            result = run.start(function)
        run.finish(None)
        given = {*map(id, run.parts.owners)}

        def is_own(value: Any) -> bool:
            return id(value) not in given and templates.is_data_container(value)

        return outcome.detached(result, is_own)

    def _watch(
        self, function: Function, run: Run, device: torch.device, known: list[Tensor]
    ) -> Observation:
        recorder = self.recorder(device)
        checks = Checks(device, recorder is not None and recorder.must_see_all)
        with recorder.warming_up(known) if recorder else nullcontext():
            return Observation(function, run, checks)


def _run_as_given(
    function: Function, call: Call, seen: Observation | None
) -> tuple[Run, torch.device]:
    """Only tensors that must move to the device are copied."""
    described = Inputs(call)
    parts = described.parts
    if seen is not None and seen.footprint.is_intact():
        device = seen.device
    else:
        device = devices.likely_device(function, call, parts.tensors)
    moved = {
        id(tensor): inputs.copy_to(device, tensor)
        for tensor in parts.tensors
        if tensor.is_cpu and device.type != "cpu"
    }
    return Run(call, described, parts, [moved.get(id(x), x) for x in parts.tensors]), device
