"""The ways in which a call runs without a graph: watched, to warm up, or plainly."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from compiled_optim.graphs.capture import backends
from compiled_optim.graphs.capture.backends import ScriptBackend
from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.observing.observer import observe
from compiled_optim.graphs.operations.checks import Checks
from compiled_optim.graphs.options import Options
from compiled_optim.graphs.values import inputs, outcome, templates
from compiled_optim.graphs.values.inputs import Call, Inputs
from compiled_optim.graphs.values.invocation import Invocation
from compiled_optim.graphs.values.templates import Parts

from . import devices

UserFunction = Callable[..., Any]


class RealCalls:
    """Each method takes what an earlier call has shown as `observation`.

    Those that watch return a new observation, and the function's result.
    """

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self._backends: dict[torch.device, ScriptBackend | None] = {}

    def backend(self, device: torch.device) -> ScriptBackend | None:
        if device not in self._backends:
            self._backends[device] = backends.backend_for(
                device, self._options.rehearse, self._options.compile, self._name
            )
        return self._backends[device]

    def watch_on_originals(
        self, function: UserFunction, call: Call, observation: Observation | None
    ) -> tuple[Observation, Any]:
        """Until it is known what a call writes, only the caller's own tensors are safe to use."""
        invocation, device = _invocation_on_originals(function, call, observation)
        return self._watch(function, invocation, device, known=[])

    def watch_on_copies(
        self, function: UserFunction, call: Call, parts: Parts, observation: Observation
    ) -> tuple[Observation, Any]:
        invocation = Invocation(
            call, observation.inputs, parts, observation.inputs.copies(parts, observation.device)
        )
        return self._watch(
            function, invocation, observation.device, observation.static_tensors.tensors
        )

    def warm_up(
        self, function: UserFunction, call: Call, parts: Parts, observation: Observation
    ) -> Any:
        backend = self.backend(observation.device)
        assert backend is not None
        invocation = Invocation(
            call, observation.inputs, parts, observation.inputs.copies(parts, observation.device)
        )
        with backend.warming_up(observation.static_tensors.tensors), backend.unrecorded():
            result = invocation.start(function)
        result, _ = invocation.conclude(result, observation.outcome, observation.changed_inputs)
        return result

    def run_plainly(
        self, function: UserFunction, call: Call, observation: Observation | None
    ) -> Any:
        if (
            observation is not None
            and observation.device.type == "cpu"
            and not self.backend(observation.device)
        ):
            args, keywords = call
            return function(*args, **dict(keywords))
        invocation, device = _invocation_on_originals(function, call, observation)
        backend = self.backend(device)
        with backend.warming_up([]) if backend else nullcontext():
            result = invocation.start(function)
        invocation.finish(None)
        input_ids = set(map(id, invocation.parts.owners))

        def is_own(value: Any) -> bool:
            return id(value) not in input_ids and templates.is_data_container(value)

        return outcome.detached(result, is_own)

    def _watch(
        self,
        function: UserFunction,
        invocation: Invocation,
        device: torch.device,
        known: list[Tensor],
    ) -> tuple[Observation, Any]:
        backend = self.backend(device)
        checks = Checks(device, backend is not None and backend.must_see_all)
        with backend.warming_up(known) if backend else nullcontext():
            return observe(function, invocation, checks)


def _invocation_on_originals(
    function: UserFunction, call: Call, observation: Observation | None
) -> tuple[Invocation, torch.device]:
    """Only tensors that must move to the device are copied."""
    described = Inputs(call)
    parts = described.parts
    if observation is not None and observation.static_tensors.is_intact():
        device = observation.device
    else:
        device = devices.likely_device(function, call, parts.tensors)
    moved = {
        id(tensor): inputs.copy_to(device, tensor)
        for tensor in parts.tensors
        if tensor.is_cpu and device.type != "cpu"
    }
    return Invocation(call, described, parts, [moved.get(id(x), x) for x in parts.tensors]), device
