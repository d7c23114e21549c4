"""One graph, with the memory through which its inputs, outputs and gradients pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.engines import Engines
from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.values import outcome, templates
from compiled_optim.graphs.values.inputs import Call, readable_later
from compiled_optim.graphs.values.invocation import Invocation, hand_back
from compiled_optim.graphs.values.templates import Parts

from .backends import ScriptBackend
from .gradients import InputGradients, OutputGradients


@dataclass
class Copying:
    """Which gradients pass through copies, since using the graph's own memory has gone wrong."""

    input_grads: bool = False
    output_grads: bool = False


class Graph:
    """A captured call. It has static copies of the inputs, which each replay refills first."""

    def __init__(self, observation: Observation, engines: Engines, copying: Copying) -> None:
        self._observation = observation
        self._engines = engines
        self._copying = copying
        self._device = observation.device
        self._outcome = observation.outcome
        use = observation.gradients
        are_changed = use.accumulates or engines.rewrite_gradients
        self.input_grads = InputGradients(use, copying.input_grads, are_changed)
        self._written = observation.static_tensors.written
        # How the captured call has differed from the observed one. Then the graph is of no use.
        self.difference: str | None = None

    def capture(
        self,
        function: Callable[..., Any],
        call: Call,
        originals: Parts,
        backend: ScriptBackend,
        takes_step: bool,
    ) -> Any:
        """Capture the call, and return its result. Without `takes_step`, no step is taken."""
        observation, engines = self._observation, self._engines
        self._statics = observation.inputs.copies(originals, self._device)
        # The function may set `requires_grad` on what it gets.
        aliases = {id(static): static.detach() for static in self._statics}
        invocation = Invocation(
            call, observation.inputs, originals, [aliases[id(x)] for x in self._statics]
        )
        with self._outcome.numbers_set(invocation.parts):
            engines.refresh()
        recording = Recording(expected=observation.signature)
        recording.mark_changing([*self._statics, *self.input_grads.own()])
        capture = backend.begin(observation, recording)
        self._capture = capture
        with (
            self.input_grads.in_place_for_capture(),
            engines.lending_to_graph(),
            capture.capturing(),
        ):
            result = invocation.start(function)

        stored_difference = self._outcome.difference(result, invocation.parts)
        self.difference = capture.difference() or stored_difference or self._missing_gradient()
        if takes_step and not capture.has_run:
            capture.replay()
        if self.difference is None:
            try:
                return self._keep(invocation, originals, result, takes_step)
            except BaseException:
                self._end_as_real_call(invocation, takes_step)
                raise
        self._end_as_real_call(invocation, takes_step)
        return outcome.detached(result, templates.is_data_container)

    def engines_are_intact(self) -> bool:
        """Whether the optimizers still use the graph's memory. This sends it their new numbers."""
        if not self._outcome.sets_numbers:
            return self._engines.are_intact()
        with self._outcome.numbers_set(Parts(self._statics, [], self._outputs)):
            return self._engines.are_intact()

    def replay(self, parts: Parts) -> Any:
        originals = parts.tensors
        if originals:
            sources = (
                originals if self._distinct is None else [originals[at] for at in self._distinct]
            )
            if self._is_on_gpu:
                sources = [readable_later(tensor, self._device) for tensor in sources]
            if self._has_recurrent:  # it may have a history
                sources = [tensor.detach() for tensor in sources]
            modes.copy_each(self._targets, sources, self._is_on_gpu)
        self.input_grads.before_replay()
        self._replay()
        self._after_replay(originals)
        parts.outputs = [output.clone() for output in self._outputs]
        if self._is_on_gpu and self._outcome.stores_inputs:  # what is stored must be on the device
            pairs = zip(originals, self._statics, strict=True)
            parts.tensors = [x if x.device == own.device else own.clone() for x, own in pairs]
        return self._outcome.apply(parts)

    def auditing(self, recording: Recording) -> Any:
        return self._capture.auditing(recording)

    def _keep(self, invocation: Invocation, originals: Parts, result: Any, takes_step: bool) -> Any:
        """Get ready to replay a capture that was as observed, and return the call's result."""
        observation = self._observation
        self._outputs = [tensor.detach() for tensor in invocation.parts.outputs]
        self._aliases = invocation.parts.tensors
        self._changed = invocation.changed(observation.changed_inputs)
        self._differentiated = invocation.differentiated()
        self._distinct = observation.inputs.distinct
        indices = self._distinct or range(len(self._statics))
        self._targets = [self._statics[at] for at in indices]
        self._is_on_gpu = self._device.type == "cuda"
        self._has_recurrent = bool(observation.inputs.recurrent)
        grads = [self._aliases[index].grad for index in self._differentiated]
        grads += [param.grad for param in observation.gradients.renewed]
        self._capture.finish(self._outputs + [grad for grad in grads if grad is not None])
        self._replay = self._capture.replay
        self.output_grads = OutputGradients(observation.gradients, self._copying.output_grads)

        with self._outcome.numbers_set(Parts(self._statics, [], self._outputs)):
            self._engines.refresh()
        if takes_step:
            self._after_replay(originals.tensors)
        copies = {id(tensor): tensor.detach().clone() for tensor in invocation.parts.outputs}
        invocation.swap_back(self._outcome, copies)
        return self._outcome.copy_of_result(result, invocation.parts)

    def _after_replay(self, originals: list[Tensor]) -> None:
        if self._changed or self._differentiated:
            hand_back(originals, self._aliases, self._changed, self._differentiated)
        self.input_grads.after_replay()
        self.output_grads.hand_out()
        # Autograd has not seen these writes.
        torch.autograd.graph.increment_version(self._written)
        self._engines.after_replay()

    def _end_as_real_call(self, invocation: Invocation, takes_step: bool) -> None:
        """Give the caller's tensors back after a capture that is of no use."""
        if takes_step:
            self.input_grads.after_replay()
            self._engines.after_replay()
            invocation.finish(self._outcome, self._observation.changed_inputs)
        else:
            invocation.swap_back(self._outcome)

    def _missing_gradient(self) -> str | None:
        if any(param.grad is None for param in self._observation.gradients.renewed):
            return "it leaves other weights without a gradient than before.\n"
        return None
