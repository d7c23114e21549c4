"""Runs the function once while watching it, and concludes what a graph of it would depend on."""

import gc
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from compiled_optim._torch import modes, private

from . import frames, inputs, outcome
from .engines import engine_side
from .footprint import Footprint
from .gradients import GradientUse
from .guards import Guards
from .inputs import Inputs
from .interception import intercepting
from .obstacles import Checks
from .outcome import Outcome
from .runs import Run
from .sightings import Sighting, Sightings, address_of, memory_of_grad
from .watching import places
from .watching.objects import too_large
from .watching.places import CONTENTS, DERIVED, FIELD, Place
from .watching.tracer import Tracer

OVERLAP = (
    "an argument shares memory with another tensor, and the function changes one of them. "
    "Pass a clone, or let the function reach that tensor in only one way"
)

# The values of a larger tensor on the host are not compared, only its count of writes.
_MOST_HOST_VALUES = 4096


class Observation:
    """Making one takes a real step. `take_result` then gives what the function has returned."""

    inputs: Inputs
    guards: Guards
    outcome: Outcome
    gradients: GradientUse
    footprint: Footprint
    # The indices of the inputs that it changes in place.
    changed_inputs: list[int]
    _result: Any

    def __init__(self, function: Callable[..., Any], run: Run, checks: Checks) -> None:
        self.device, self.settings = checks.device, modes.GlobalSettings()
        sightings = Sightings(checks, run.parts.tensors)
        self._watch(function, run, sightings)
        self.obstacles = checks.messages()
        met = (*run.parts.tensors, *(tensor for tensor, _ in sightings.tensors()))
        on_devices = (tensor.device for tensor in met if not (tensor.is_cpu or tensor.is_meta))
        # The device that it has used, unless that is only the CPU.
        self.accelerator = checks.accelerator or next(on_devices, None)
        recording = sightings.recording
        self.signature, self.generators = recording.signature, [*recording.generators.values()]
        self.steps = sightings.steps()
        for optimizer in filter(None, map(engine_side, self.steps)):
            optimizer.prepare()  # it may move weights, and so comes before their addresses

        self._note_tensors(sightings)
        self._describe_python(run, sightings)
        self._describe_memory(sightings)
        self._find_leftovers(run, sightings)
        # Why no replay could have the effects of this call.
        self.causes = [*sightings.objects.log.causes, *self.outcome.causes]
        log = sightings.objects.log
        changes_array = any(place.is_written and place.kind is DERIVED for place in log.places())
        self.can_be_undone = not (log.causes or changes_array)
        self.had_copies = self.inputs.are_like_copies()
        run.parts.made = self.outcome.parts.made
        run.finish(self.outcome, self.changed_inputs)
        self.inputs.parts = self.outcome.parts = type(run.parts)()
        for place in self.inputs.carried:
            place.before = None

    def take_result(self) -> Any:
        result, self._result = self._result, None
        return result

    def _watch(self, function: Callable[..., Any], run: Run, sightings: Sightings) -> None:
        objects = sightings.objects
        log, tracer = objects.log, Tracer(objects, sightings.note_engine)
        states = _random_states()
        with (
            sightings.noting_optimizers(),
            intercepting(sightings.recording),
            objects.ages.watching(),
        ):
            self._result = run.start(function, tracer.run)
            with modes.without_function_modes():
                log.close()
            unchanged = [place for place in log.places() if not place.is_written]
        for place in unchanged:  # such as the hooks through which we have watched
            place.before = place.get()
        self.has_compiled_code = tracer.has_met_compiled_code
        self.modules = [x for x in objects.ages.old_objects() if places.is_a(x, nn.Module)]
        for name, state in states.items():
            if state != _random_states()[name]:
                log.causes = {f"it draws from `{name}`. {_DRAW_ADVICE}": None}

    def _note_tensors(self, sightings: Sightings) -> None:
        """Add to the log what the call has done to tensors, apart from their values."""
        log = sightings.objects.log
        for tensor, first in sightings.tensors():
            name = sightings.objects.name_of(tensor)
            if tensor.requires_grad != first.requires_grad:
                log.read(FIELD, tensor, modes.REQUIRES_GRAD, f"{name}.requires_grad")
                for place in log.places_of(tensor):
                    place.before, place.is_written = first.requires_grad, True
            # FSDP frees the memory of a gathered weight, and gets new memory in each call.
            if address_of(tensor) not in (first.address, 0):
                log.causes[f"the function itself changes `{name}.data`. Use copy_()"] = None
            is_used = inputs.memories_of([tensor])[0] in sightings.recording.used
            if tensor.is_cpu and self.device.type != "cpu" and is_used:
                # A number on the host is frozen into the kernels that take it.
                log.read(DERIVED, tensor, _values_on_host, name)
        for place in log.places():
            early = sightings.written_early.get(id(place.owner))
            if early is not None and place.is_written and place.key not in early:
                place.is_read = True  # by the step that came before the write

    def _describe_python(self, run: Run, sightings: Sightings) -> None:
        objects, log = sightings.objects, sightings.objects.log
        objects.let_go()
        log.drop_temporaries(objects.doubtful)
        if any(id(place.owner) in objects.doubtful and place.is_written for place in log.places()):
            gc.collect(1)
            log.drop_temporaries(objects.doubtful)
        reached = _reached(log.places()) | {*map(id, run.parts.owners)}
        grads = {first.grad for _, first in sightings.tensors()}
        self._changing = sightings.input_memories | grads

        def was_made(value: Any) -> bool:
            return objects.was_made(value, reached)

        def is_lasting(tensor: Tensor) -> bool:
            is_changing = inputs.memories_of([tensor])[0] in self._changing
            return not (is_changing or sightings.recording.is_new(tensor))

        for owner in Outcome(self._result, log, run.parts, was_made, is_lasting).parts.made:
            log.forget(owner)
        self.inputs, fixed = _describe_inputs(run, log)
        self.guards = Guards(fixed)
        self._reached_memories = {*inputs.memories_of(_tensors_in(fixed))}
        self._changing.update(inputs.memories_of(self.inputs.parts.tensors))
        self.outcome = Outcome(self._result, log, self.inputs.parts, was_made, is_lasting)
        self.outcome.set_early(lambda group, key: key in sightings.written_early.get(id(group), ()))
        given = {*map(id, self.inputs.parts.owners)}
        self._result = outcome.detached(self._result, lambda x: id(x) not in given and was_made(x))
        run.parts.owners = self.inputs.parts.owners
        for place in fixed:
            if place.key is too_large:
                log.causes[f"it may read all of `{place.name}`, which is too large to compare"] = (
                    None
                )

    def _describe_memory(self, sightings: Sightings) -> None:
        recording, given = sightings.recording, self.inputs.parts.tensors
        used = recording.used | sightings.stepped_grads
        used.update(inputs.memories_of(self.outcome.parts.outputs))
        lasting = [
            (tensor, first)
            for tensor, first in sightings.tensors()
            if inputs.memories_of([tensor])[0] not in self._changing
        ]
        self.gradients = GradientUse()
        for tensor, first in lasting:
            is_asked = id(tensor) in sightings.stepped | sightings.objects.asked_for_grad
            _note_gradient(self.gradients, tensor, first, is_asked, used, recording)
        stepped = [tensor for tensor, _ in lasting if id(tensor) in sightings.stepped]
        self.footprint = Footprint(
            [tensor for tensor, _ in lasting],
            [tensor for tensor, first in lasting if tensor.requires_grad == first.requires_grad],
            recording.written | {*inputs.memories_of(stepped)},
        )
        memories = inputs.memories_of(given)
        self.changed_inputs = [at for at, each in enumerate(memories) if each in recording.written]
        # A tensor that is both an input and in a closure has passed for an input alone.
        shared = self._reached_memories.intersection(memories)
        is_stepped = not {*memories}.isdisjoint(inputs.memories_of(_params(self.steps)))
        if (
            is_stepped
            or shared & recording.written
            or self.footprint.overlaps(given, self.changed_inputs)
        ):
            sightings.objects.log.causes[OVERLAP] = None

    def _find_leftovers(self, run: Run, sightings: Sightings) -> None:
        """A new tensor that outlives the call has been put somewhere, seen or not."""
        recording = sightings.recording
        stored = self.outcome.parts.outputs[: self.outcome.stored_outputs]
        grads = [t.grad for t in (*self.gradients.assigned, *run.parts.tensors) if t.is_leaf]
        known = {*inputs.memories_of([*stored, *(grad for grad in grads if grad is not None)])}
        del self.outcome.parts.outputs[len(stored) :]
        self.outcome.parts.made[:] = self.outcome.parts.made[: self.outcome.stored_made]

        def leftovers() -> list[Any]:
            alive = recording.survivors().items()
            return [each for key, each in alive if key not in known and not each.is_engines]

        if leftovers():
            gc.collect()
        for memory in leftovers()[:1]:
            sightings.objects.log.causes[
                "it keeps a tensor where no replay could put one, or keeps one with its history, "
                f"which detach() avoids. That tensor comes from:\n{frames.show(memory.stack)}"
            ] = None


def _describe_inputs(run: Run, log: Any) -> tuple[Inputs, list[Place]]:
    """Also return the places that must keep their very values."""
    read = [place for place in log.places() if place.is_read]
    carried = [p for p in read if p.is_written and p.kind.put is not None and not p.holds()]
    single = [place for place in carried if place.kind is not CONTENTS]
    # What lies inside an input is described with it.
    data = {*map(id, run.parts.tensors)}
    inside = {*map(id, Inputs(run.call, single, log, data=data).parts.owners)}
    carried = [place for place in carried if id(place.owner) not in inside]
    inside.update(map(id, Inputs(run.call, carried, log, data=data).parts.owners))
    carried_ids = {*map(id, carried)}
    fixed = [p for p in read if id(p.owner) not in inside and id(p) not in carried_ids]
    return Inputs(run.call, carried, log, _reached(fixed), data), fixed


def _values(found: list[Place]) -> list[Any]:
    values: list[Any] = []
    for place in found:
        if place.kind is CONTENTS:
            values += place.before.values() if type(place.before) is dict else place.before
        else:
            values.append(place.before)
    for value in values:  # it grows
        if places.is_a(value, tuple):
            values += tuple.__iter__(value)
    return values


def _reached(found: list[Place]) -> set[int]:
    return {*map(id, _values(found))}


def _tensors_in(found: list[Place]) -> list[Tensor]:
    return [value for value in _values(found) if places.is_a(value, Tensor)]


def _params(steps: Any) -> list[Tensor]:
    return [param for each in steps for group in each.param_groups for param in group["params"]]


def _note_gradient(
    use: GradientUse,
    tensor: Tensor,
    first: Sighting,
    is_asked: bool,
    used: set[int],
    recording: Any,
) -> None:
    is_assigned = memory_of_grad(tensor) != first.grad
    if first.grad is None:
        if is_assigned or is_asked:
            use.cleared.append(tensor)
    elif first.grad in used:
        use.present.append(tensor)
        use.fed.append(tensor)
        use.changes_fed |= first.grad in recording.written
    elif is_asked and not is_assigned:
        use.present.append(tensor)
    if is_assigned:
        use.assigned.append(tensor)
        if tensor.grad is not None and (tensor.grad.is_sparse or recording.is_new(tensor.grad)):
            use.renewed.append(tensor)


_DRAW_ADVICE = "Draw outside the function and pass the number as a tensor, or draw with torch"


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
