"""Runs the function once while watching it, and concludes what a graph of it would depend on."""

import gc
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compiled_optim._torch import modes, private
from compiled_optim.graphs import frames
from compiled_optim.graphs.engines import engine_side, params_of_all
from compiled_optim.graphs.operations.checks import Checks
from compiled_optim.graphs.operations.interception import intercepting
from compiled_optim.graphs.operations.recording import Memory
from compiled_optim.graphs.values.inputs import memories_of
from compiled_optim.graphs.values.invocation import Invocation
from compiled_optim.graphs.values.outcome import Outcome, detached
from compiled_optim.graphs.values.templates import Parts
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.arrays import too_large
from compiled_optim.graphs.watching.places import DERIVED, FIELD
from compiled_optim.graphs.watching.tracer import BytecodeTracer

from . import python_state
from .gradient_use import GradientUse
from .guards import Guards
from .observation import Observation
from .static_tensors import StaticTensors
from .tensor_tracker import TensorTracker, address_of

# The values of a larger tensor on the host are not compared, only its count of writes.
_MOST_HOST_VALUES = 4096

_OVERLAP = (
    "an argument shares memory with another tensor, and the function changes one of them. "
    "Pass a clone, or let the function reach that tensor in only one way"
)
_DRAW_ADVICE = "Draw outside the function and pass the number as a tensor, or draw with torch"


def observe(
    function: Callable[..., Any], invocation: Invocation, checks: Checks
) -> tuple[Observation, Any]:
    """Take a real step. Return what it has shown, and the function's result."""
    return _Observer(invocation, checks).observe(function)


class _Observer:
    """Serves one call. It must hold no tensor that the call has made, or that would seem kept."""

    def __init__(self, invocation: Invocation, checks: Checks) -> None:
        self._invocation = invocation
        self._checks = checks
        self._tracker = TensorTracker(checks, invocation.parts.tensors)
        self._recording = self._tracker.recording
        self._watcher = self._tracker.watcher
        self._log = self._watcher.log

    def observe(self, function: Callable[..., Any]) -> tuple[Observation, Any]:
        settings = modes.GlobalSettings()
        self._watch(function)
        obstacles = self._checks.messages()
        accelerator = self._accelerator()
        self._steps = self._tracker.steps()
        for optimizer in filter(None, map(engine_side, self._steps)):
            optimizer.prepare()  # it may move weights, and so comes before their addresses

        self._log_tensors()
        self._describe_python()
        self._describe_memory()
        self._find_leftovers()

        changes_array = any(p.is_written and p.kind is DERIVED for p in self._log.places())
        observation = Observation(
            device=self._checks.device,
            accelerator=accelerator,
            inputs=self._inputs,
            guards=self._guards,
            settings=settings,
            static_tensors=self._footprint,
            gradients=self._gradients,
            signature=self._recording.signature,
            outcome=self._outcome,
            changed_inputs=self._changed_inputs,
            steps=self._steps,
            generators=list(self._recording.generators.values()),
            modules=self._modules,
            has_compiled_code=self._has_compiled_code,
            obstacles=obstacles,
            fallback_reasons=[*self._log.fallback_reasons, *self._outcome.fallback_reasons],
            can_be_undone=not (self._log.fallback_reasons or changes_array),
            had_copies=self._inputs.are_like_copies(),
        )
        self._finish_call()
        return observation, self._result

    def _watch(self, function: Callable[..., Any]) -> None:
        ages = self._watcher.objects.ages
        tracer = BytecodeTracer(self._watcher, self._tracker.note_engine)
        random_states = _random_states()
        with self._tracker.noting_optimizers(), intercepting(self._recording), ages.watching():
            self._result = self._invocation.start(function, tracer.run)
            with modes.without_function_modes():
                self._log.close()
            unchanged = [place for place in self._log.places() if not place.is_written]
        for place in unchanged:  # such as the hooks through which we have watched
            place.before = place.get()
        self._has_compiled_code = tracer.has_met_compiled_code
        self._modules = [x for x in ages.old_objects() if places.is_a(x, nn.Module)]
        for name, state in random_states.items():
            if state != _random_states()[name]:
                self._log.fallback_reasons.clear()  # this says more than they do
                self._log.add_fallback_reason(f"it draws from `{name}`. {_DRAW_ADVICE}")

    def _accelerator(self) -> torch.device | None:
        """The device that the call has used, unless that is only the CPU."""
        met = self._invocation.parts.tensors + [tensor for tensor, _ in self._tracker.tensors()]
        devices = (tensor.device for tensor in met if not (tensor.is_cpu or tensor.is_meta))
        return self._checks.accelerator or next(devices, None)

    def _log_tensors(self) -> None:
        """Add to the log what the call has done to tensors, apart from their values."""
        log = self._log
        for tensor, before in self._tracker.tensors():
            name = self._watcher.objects.name_of(tensor)
            if tensor.requires_grad != before.requires_grad:
                log.read(FIELD, tensor, modes.REQUIRES_GRAD, f"{name}.requires_grad")
                for place in log.places_of(tensor):
                    place.before = before.requires_grad
                    place.is_written = True
            # FSDP frees the memory of a gathered weight, and gets new memory in each call.
            if address_of(tensor) not in (before.address, 0):
                log.add_fallback_reason(f"the function itself changes `{name}.data`. Use copy_()")
            is_used = _memory_of(tensor) in self._recording.used
            if tensor.is_cpu and self._checks.device.type != "cpu" and is_used:
                # A number on the host is frozen into the kernels that take it.
                log.read(DERIVED, tensor, _values_on_host, name)
        for place in log.places():
            early = self._tracker.written_early.get(id(place.owner))
            if early is not None and place.is_written and place.key not in early:
                place.is_read = True  # by the step that came before the write

    def _describe_python(self) -> None:
        """Turn the log into the call's inputs, guards and outcome."""
        log = self._log
        parts = self._invocation.parts
        self._drop_temporaries()
        reached = python_state.ids_in(log.places()) | set(map(id, parts.owners))
        # The memories for which each call has others: those of its inputs and of gradients.
        self._changing = self._tracker.input_memories | {
            before.grad for _, before in self._tracker.tensors()
        }

        def was_made(value: Any) -> bool:
            return self._watcher.objects.was_made(value, reached)

        # The containers that a replay builds anew need no guards.
        for owner in Outcome(self._result, log, parts, was_made, self._is_lasting).parts.made:
            log.forget(owner)
        self._inputs, constants = python_state.split_reads(self._invocation, log)
        self._guards = Guards(constants)
        self._guarded_memories = set(memories_of(python_state.tensors_in(constants)))
        self._changing.update(memories_of(self._inputs.parts.tensors))

        self._outcome = Outcome(self._result, log, self._inputs.parts, was_made, self._is_lasting)
        written_early = self._tracker.written_early
        self._outcome.set_early(lambda group, key: key in written_early.get(id(group), ()))
        input_ids = set(map(id, self._inputs.parts.owners))
        self._result = detached(self._result, lambda x: id(x) not in input_ids and was_made(x))
        parts.owners = self._inputs.parts.owners
        for place in constants:
            if place.key is too_large:
                reason = f"it may read all of `{place.name}`, which is too large to compare"
                log.add_fallback_reason(reason)

    def _drop_temporaries(self) -> None:
        """Forget the objects that passed for old, but that nothing else keeps alive."""
        maybe_new = self._watcher.objects.maybe_new
        self._watcher.let_go()
        self._log.drop_temporaries(maybe_new)
        if any(id(place.owner) in maybe_new and place.is_written for place in self._log.places()):
            gc.collect(1)
            self._log.drop_temporaries(maybe_new)

    def _is_lasting(self, tensor: Tensor) -> bool:
        return not (_memory_of(tensor) in self._changing or self._recording.is_new(tensor))

    def _describe_memory(self) -> None:
        """Find the tensors that a graph would use by address, and what it does to gradients."""
        tracker = self._tracker
        recording = self._recording
        lasting = [pair for pair in tracker.tensors() if _memory_of(pair[0]) not in self._changing]

        used = recording.used | tracker.stepped_grads
        used.update(memories_of(self._outcome.parts.outputs))
        asked = tracker.stepped | self._watcher.attributes.asked_for_grad
        self._gradients = GradientUse()
        for tensor, before in lasting:
            self._gradients.add(tensor, before.grad, id(tensor) in asked, used, recording)

        stepped = [tensor for tensor, _ in lasting if id(tensor) in tracker.stepped]
        self._footprint = StaticTensors(
            tensors=[tensor for tensor, _ in lasting],
            steady=[t for t, before in lasting if t.requires_grad == before.requires_grad],
            written=recording.written | set(memories_of(stepped)),
        )
        memories = memories_of(self._inputs.parts.tensors)
        self._changed_inputs = [at for at, each in enumerate(memories) if each in recording.written]
        if self._inputs_overlap(set(memories)):
            self._log.add_fallback_reason(_OVERLAP)

    def _inputs_overlap(self, memories: set[int]) -> bool:
        """Whether memory that the call changes is an input, and is also reached in another way."""
        if not memories.isdisjoint(memories_of(params_of_all(self._steps))):
            return True
        # A tensor that is both an input and in a closure has passed for an input alone.
        if memories & self._guarded_memories & self._recording.written:
            return True
        return self._footprint.overlaps(self._inputs.parts.tensors, self._changed_inputs)

    def _find_leftovers(self) -> None:
        """A new tensor that outlives the call must be one that a replay puts in its place."""
        self._outcome.drop_result_parts()
        with_grads = self._gradients.assigned + self._invocation.parts.tensors
        grads = [each.grad for each in with_grads if each.is_leaf and each.grad is not None]
        known = set(memories_of(self._outcome.parts.outputs + grads))

        def leftovers() -> list[Memory]:
            alive = self._recording.survivors().items()
            return [each for key, each in alive if key not in known and not each.in_optimizer]

        if leftovers():
            gc.collect()
        if found := leftovers():
            self._log.add_fallback_reason(
                "it keeps a tensor where no replay could put one, or keeps one with its history, "
                "which detach() avoids. That tensor comes from:\n"
                + frames.show(found[0].stack or [])
            )

    def _finish_call(self) -> None:
        """Give the caller's tensors back, and keep none of this call's alive."""
        self._invocation.parts.made = self._outcome.parts.made
        self._invocation.finish(self._outcome, self._changed_inputs)
        self._inputs.parts = Parts()
        self._outcome.parts = Parts()
        for place in self._inputs.recurrent:
            place.before = None


def _memory_of(tensor: Tensor) -> int:
    return memories_of([tensor])[0]


def _random_states() -> dict[str, Any]:
    """Native code may draw from the global generators with no call that could be seen."""
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["np.random"] = pickle.dumps(numpy_random.get_state(legacy=False))
    return states


def _values_on_host(tensor: Tensor) -> Any:
    if tensor.numel() > _MOST_HOST_VALUES:
        return private.version_of(tensor)
    return tuple(tensor.detach().flatten().tolist())
