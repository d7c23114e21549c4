"""Records a rule's calls of matrix functions, and the state that only they can touch."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from compiled_optim.rules.step import FullStep, Initial, MatrixState, Step

from . import markers
from .calls import CLOCK, MatrixCall, leaves, map_leaves, share_storage
from .draws import NoiseOperand
from .initial import initial_values
from .mistakes import at
from .operands import Operand, Ref, Role
from .precision import compute_dtype
from .state_recorder import StateRecorder
from .states import SHAPED, StateSpec
from .step_graph import StepGraph
from .tracing import is_symbol, node_of, unit_of


@dataclass
class _Arguments:
    """What the step must compute for one call of a matrix function."""

    # The value that a pass writes into each operand before the call.
    fills: dict[Operand, Tensor] = field(default_factory=dict)
    # The operands that are keys of noise, and the dtype of the numbers drawn from each.
    noise: dict[Ref, torch.dtype] = field(default_factory=dict)


class MatrixCallRecorder:
    """Lists the calls in `calls`, and puts a marker for each into the graph."""

    def __init__(self, step: FullStep, graph: StepGraph, states: StateRecorder) -> None:
        self._step = step
        self._graph = graph
        self._states = states
        self._compute_dtype = compute_dtype(graph.dtype)
        self.calls: list[MatrixCall] = []
        # The elementwise state that functions get as it is stored, and that so cannot be in codes.
        self.raw_states: set[str] = set()
        self._scratch_count = 0
        self._last_with_state: Tensor | None = None

    def declare(
        self, name: str, shape: Sequence[int], initial: Initial, dtype: torch.dtype | None
    ) -> MatrixState:
        if not isinstance(shape, Sequence) or not all(
            isinstance(size, Integral) and size >= 0 for size in shape
        ):
            raise TypeError(
                at(f"the shape of {name!r} must be integers, as x.shape's, not {shape}")
            )
        dtype = dtype or self._compute_dtype
        spec = StateSpec(SHAPED, SHAPED, dtype, shape=tuple(shape))
        if isinstance(initial, Real):
            spec = replace(spec, initial=float(initial))
        else:
            spec = replace(spec, values=initial_values(name, initial, tuple(shape), dtype))
        self._states.declare_shaped(name, spec)
        return MatrixState(name)

    def in_step(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        results: int,
        into: Any,
        dtype: torch.dtype | None,
        when: Callable[[int], bool] | None,
        shared: bool,
        stack: bool,
        skip: Tensor | None,
    ) -> list[Tensor]:
        """Record `x.batched`. `skip` is the condition under which the step must write nothing."""
        if when is not None and results:
            raise ValueError(at("work that is not done in every step can only write `into` state"))
        arguments = _Arguments()
        scratch_dtype = dtype or self._compute_dtype

        def place(operand: Any) -> Ref:
            if isinstance(operand, NoiseOperand):
                return self._place_noise(operand, arguments)
            if not is_symbol(operand):
                return self._state_ref(operand)
            if skip is not None and operand is not skip:  # a decomposition would raise at a NaN
                operand = torch.where(skip, 1.0, operand)
            return self._place_value(operand, scratch_dtype, arguments)

        refs = map_leaves(place, operands)
        states = [self._state_ref(state) for state in leaves(into)]
        # A result takes the memory of an operand, as far as there are any.
        targets = [each for each in arguments.fills if each.ref.role is Role.MATRIX][:results]
        while len(targets) < results:
            targets.append(self._new_scratch(scratch_dtype))
        skip_ref = place(skip) if states and skip is not None else None
        self._add(
            MatrixCall(
                function,
                operands=refs,
                outputs=tuple([target.ref for target in targets] + states),
                when=when,
                skip=skip_ref,
                is_stack=stack,
                is_shared=shared,
                is_between_steps=False,
                reads_group=False,
                noise=arguments.noise,
            )
        )

        # Calls that meet state run in the order in which they are written.
        has_state = any(ref.role is Role.STATE for ref in leaves([refs, states]))
        earlier = self._last_with_state if has_state else None
        call = self._mark_last_call(arguments.fills, earlier, targets, writes=bool(states))
        if has_state:
            self._last_with_state = call
        return [self._graph.mark(markers.matrix_result, call, index) for index in range(results)]

    def between_steps(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        into: Any,
        when: Callable[[int], bool],
        shared: bool,
    ) -> None:
        """Record `x.between_steps`."""
        arguments = _Arguments()

        def place(state: Any) -> Ref:
            if isinstance(state, NoiseOperand):
                return self._place_noise(state, arguments)
            if is_symbol(state):
                raise TypeError(at("x.between_steps takes state, not the values of a step"))
            if not isinstance(state, str):
                return self._state_ref(state)
            name = self._step.prefix + state
            if not self._states.is_per_element(name):
                raise ValueError(at(f"{state!r} has not been declared by x.state({state!r})"))
            self.raw_states.add(name)
            return Ref(Role.STATE, name, "element")

        self._add(
            MatrixCall(
                function,
                operands=map_leaves(place, operands),
                outputs=tuple(place(state) for state in leaves(into)),
                when=when,
                skip=None,
                is_stack=False,
                is_shared=shared,
                is_between_steps=True,
                reads_group=False,
                noise=arguments.noise,
            )
        )
        if arguments.fills:  # the step computes the keys of its noise
            self._mark_last_call(arguments.fills, None, [], writes=True)

    def _place_value(self, value: Tensor, scratch_dtype: torch.dtype, arguments: _Arguments) -> Ref:
        unit = unit_of(value)
        if unit == "tensor":
            dtype = node_of(value).meta["dtype"]
            if dtype.is_floating_point:
                dtype = self._compute_dtype
            target = Operand(self._next_number_ref(arguments), dtype)
        else:
            target = self._new_scratch(scratch_dtype)
            if unit != "element":
                value = value * torch.ones_like(self._step.weight)
        arguments.fills[target] = value
        return target.ref

    def _place_noise(self, operand: NoiseOperand, arguments: _Arguments) -> Ref:
        ref = self._next_number_ref(arguments)
        arguments.fills[Operand(ref, torch.int32)] = operand.key
        arguments.noise[ref] = self._compute_dtype
        return ref

    def _next_number_ref(self, arguments: _Arguments) -> Ref:
        """Where the call's next argument goes, if that is one number for each tensor."""
        return Ref(Role.VALUE, f"{len(self.calls)}.{len(arguments.fills)}")

    def _new_scratch(self, dtype: torch.dtype) -> Operand:
        ref = Ref(Role.MATRIX, self._scratch_count, "element")
        self._scratch_count += 1
        return Operand(ref, dtype)

    def _mark_last_call(
        self,
        fills: dict[Operand, Tensor],
        earlier: Tensor | None,
        results: list[Operand],
        writes: bool,
    ) -> Tensor:
        call = self._graph.mark(markers.matrix_call, tuple(fills.values()), earlier)
        node_of(call).meta.update(
            number=len(self.calls) - 1,
            fills=[(target, node_of(value)) for target, value in fills.items()],
            results=results,
            writes=writes,
        )
        return call

    def _add(self, call: MatrixCall) -> None:
        if not callable(call.function) or not callable(call.when or call.function):
            raise TypeError(at("a matrix function and its `when` must be functions"))
        if not call.outputs:
            raise ValueError(at("a matrix function must have results, or write `into` state"))
        if call.when is not None and CLOCK not in self._states.specs:
            updates = self._states.declare(CLOCK, "tensor", 0, torch.int64)
            self._states.store(CLOCK, updates + 1)
        held = _held_by(call.function)
        if any(map(is_symbol, held)):
            advice = "pass it as an operand of x.batched, or call x.hyper inside the function"
            raise TypeError(
                at(f"a matrix function cannot use a rule's value from outside: {advice}")
            )
        reads_group = any(each is self._step for each in held)
        self.calls.append(call._replace(reads_group=reads_group))

    def _state_ref(self, state: Any) -> Ref:
        if not isinstance(state, MatrixState):
            advice = "the rule's values, matrix state and x.noise(); bind constants by partial"
            raise TypeError(at(f"a matrix function cannot be given {state!r}, only {advice}"))
        return Ref(Role.STATE, state.name, SHAPED)


def _held_by(function: Callable[..., Any], depth: int = 8) -> list[Any]:
    """What a closure, a partial or an object keeps. The search ends at a rule's own objects."""
    found: dict[int, Any] = {}
    reached: list[Any] = [function]
    for _ in range(depth):
        fresh = {id(each): each for each in reached if id(each) not in found}
        found.update(fresh)
        reached = []
        for each in fresh.values():
            if type(each) is FunctionType:
                reached += (each.__closure__, each.__defaults__, each.__kwdefaults__)
            elif not issubclass(type(each), type | ModuleType | Step | fx.Proxy | Tensor):
                reached += gc.get_referents(each)
    return list(found.values())


@dataclass(frozen=True)
class AsMatrices:
    """Gives a function `[batch, rows, columns]`, half at a time to halve the memory it needs."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, tensors: Tensor) -> Tensor:
        whole = tensors.flatten(2)
        for matrices in whole.chunk(2 if whole.itemsize > 2 else 1):
            result = self.function(matrices)
            if not isinstance(result, Tensor) or result.shape != matrices.shape:
                found = tuple(result.shape) if isinstance(result, Tensor) else result
                raise ValueError(
                    f"the matrix function {self.function!r} must return the shape that it gets, "
                    f"{tuple(matrices.shape)}, not {found!r}"
                )
            if result is not matrices:
                matrices.copy_(result.clone() if share_storage(result, matrices) else result)
            del result
        return whole.view(tensors.shape)
