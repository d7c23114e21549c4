"""One graph, with the memory through which its inputs, outputs and gradients pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes

from . import outcome, templates
from .engines import Engines
from .gradients import FedGradients, LeftGradients
from .inputs import Call, readable_later
from .observation import Observation
from .recorders import Recorder
from .recording import Recording
from .runs import Run, hand_back
from .templates import Parts


@dataclass
class Copying:
    """Which gradients pass through copies, since using the graph's own memory has gone wrong."""

    fed: bool = False
    left: bool = False


class Graph:
    def __init__(self, observation: Observation, engines: Engines, copying: Copying) -> None:
        self._observation, self._engines, self._copying = observation, engines, copying
        self._device, self._outcome = observation.device, observation.outcome
        use = observation.gradients
        self.fed = FedGradients(use, copying.fed, use.changes_fed or engines.rewrite_gradients)
        self._written = observation.footprint.written
        # How the captured call has differed from the observed one. Then the graph is of no use.
        self.difference: str | None = None

    def capture(
        self, function: Callable[..., Any], call: Call, given: Parts, recorder: Recorder, runs: bool
    ) -> Any:
        """Capture, and return the result of a first step. That is left out unless it `runs`."""
        observation, engines = self._observation, self._engines
        self._statics = observation.inputs.copies(given, self._device)
        # The function may set `requires_grad` on what it gets.
        aliases = {id(static): static.detach() for static in self._statics}
        run = Run(call, observation.inputs, given, [aliases[id(x)] for x in self._statics])
        with self._outcome.numbers_set(run.parts):
            engines.refresh()
        recording = Recording(expected=observation.signature)
        recording.mark_changing([*self._statics, *self.fed.own()])
        self._capture = capture = recorder.begin(observation, recording)
        with self.fed.in_place_for_capture(), engines.lending_to_graph(), capture.capturing():
            result = run.start(function)

        stored_difference = self._outcome.difference(result, run.parts)
        self.difference = capture.difference() or stored_difference or self._missing_gradient()
        if runs and not capture.has_run:
            capture.replay()
        if self.difference is None:
            try:
                return self._keep(run, given, result, runs)
            except BaseException:
                self._end_as_real_call(run, runs)
                raise
        self._end_as_real_call(run, runs)
        return outcome.detached(result, templates.is_data_container)

    def engines_are_intact(self) -> bool:
        """Changed hyper-parameters are sent to the graph."""
        if not self._outcome.sets_numbers:
            return self._engines.are_intact()
        with self._outcome.numbers_set(Parts(self._statics, [], self._outputs)):
            return self._engines.are_intact()

    def replay(self, parts: Parts) -> Any:
        given = parts.tensors
        if given:
            sources = given if self._distinct is None else [given[at] for at in self._distinct]
            if self._is_remote:
                sources = [readable_later(tensor, self._device) for tensor in sources]
            if self._has_carried:  # it may have a history
                sources = [tensor.detach() for tensor in sources]
            modes.copy_each(self._targets, sources, self._is_remote)
        self.fed.before_replay()
        self._replay()
        self._after_replay(given)
        parts.outputs = [output.clone() for output in self._outputs]
        if self._is_remote and self._outcome.stores_inputs:  # what is stored must be on the device
            pairs = zip(given, self._statics, strict=True)
            parts.tensors = [x if x.device == own.device else own.clone() for x, own in pairs]
        return self._outcome.apply(parts)

    def auditing(self, recording: Recording) -> Any:
        return self._capture.auditing(recording)

    def _keep(self, run: Run, given: Parts, result: Any, runs: bool) -> Any:
        observation = self._observation
        self._outputs = [tensor.detach() for tensor in run.parts.outputs]
        self._aliases = run.parts.tensors
        self._changed = run.changed(observation.changed_inputs)
        self._differentiated = run.differentiated()
        self._distinct = observation.inputs.distinct
        self._targets = [self._statics[at] for at in self._distinct or range(len(self._statics))]
        self._is_remote = self._device.type == "cuda"
        self._has_carried = bool(observation.inputs.carried)
        grads = [self._aliases[index].grad for index in self._differentiated]
        grads += [param.grad for param in observation.gradients.renewed]
        self._capture.finish([*self._outputs, *(grad for grad in grads if grad is not None)])
        self._replay = self._capture.replay
        self.left = LeftGradients(observation.gradients, self._copying.left)

        with self._outcome.numbers_set(Parts(self._statics, [], self._outputs)):
            self._engines.refresh()
        if runs:
            self._after_replay(given.tensors)
        copies = {id(tensor): tensor.detach().clone() for tensor in run.parts.outputs}
        run.swap_back(self._outcome, copies)
        return self._outcome.copy_of_result(result, run.parts)

    def _after_replay(self, given: list[Tensor]) -> None:
        if self._changed or self._differentiated:
            hand_back(given, self._aliases, self._changed, self._differentiated)
        self.fed.after_replay()
        self.left.hand_out()
        # Autograd has not seen these writes.
        torch.autograd.graph.increment_version(self._written)
        self._engines.after_replay()

    def _end_as_real_call(self, run: Run, runs: bool) -> None:
        if runs:
            self.fed.after_replay()
            self._engines.after_replay()
            run.finish(self._outcome, self._observation.changed_inputs)
        else:
            run.swap_back(self._outcome)

    def _missing_gradient(self) -> str | None:
        is_missing = any(param.grad is None for param in self._observation.gradients.renewed)
        return "it leaves other weights without a gradient than before.\n" if is_missing else None
