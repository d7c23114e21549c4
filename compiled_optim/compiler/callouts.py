"""Records a rule's calls of matrix functions, and the state that only they can touch."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from compiled_optim.rules.step import Initial, MatrixState, Step

from . import markers
from .calls import CLOCK, MatrixCall, leaves, map_leaves, share_storage
from .draws import NoiseOperand
from .initial import initial_values
from .mistakes import at
from .operands import Operand, Ref, Role
from .precision import compute_dtype
from .states import SHAPED, StateSpec
from .tracing import is_symbol, node_of, unit_of

if TYPE_CHECKING:
    from .recorder import Recorder


class Callouts:
    def __init__(self, x: "Recorder") -> None:
        self._x = x
        self.calls: list[MatrixCall] = []
        # The elementwise state that functions get as it is stored.
        self.stored: set[str] = set()
        self._scratch = 0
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
        dtype = dtype or compute_dtype(self._x.dtype)
        spec = StateSpec(SHAPED, SHAPED, dtype, shape=tuple(shape))
        if isinstance(initial, Real):
            spec = replace(spec, initial=float(initial))
        else:
            spec = replace(spec, values=initial_values(name, initial, tuple(shape), dtype))
        if self._x.keeper.specs.setdefault(name, spec) != spec:
            raise ValueError(at(f"the rule has two states named {name!r}"))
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
    ) -> list[Tensor]:
        x, number, compute = self._x, len(self.calls), compute_dtype(self._x.dtype)
        if when is not None and results:
            raise ValueError(at("work that is not done in every step can only write `into` state"))
        fills: dict[Operand, Tensor] = {}
        noise: dict[Ref, torch.dtype] = {}

        def scratch() -> Operand:
            self._scratch += 1
            return Operand(Ref(Role.MATRIX, self._scratch - 1, "element"), dtype or compute)

        def place(operand: Any) -> Ref:
            if isinstance(operand, NoiseOperand):
                return self._place_noise(operand, fills, noise)
            if not is_symbol(operand):
                return self._state_ref(operand)
            if x.skip is not None and operand is not x.skip:  # a decomposition would raise at a NaN
                operand = torch.where(x.skip, 1.0, operand)
            if (unit := unit_of(operand)) == "tensor":
                kind = node_of(operand).meta["dtype"]
                ref = Ref(Role.VALUE, f"{number}.{len(fills)}")
                target = Operand(ref, compute if kind.is_floating_point else kind)
            else:
                target = scratch()
                operand = operand if unit == "element" else operand * torch.ones_like(x.weight)
            fills[target] = operand
            return target.ref

        refs, states = map_leaves(place, operands), [*map(self._state_ref, leaves(into))]
        # A result takes the memory of an operand, as far as there are any.
        gives = [target for target in fills if target.ref.role is Role.MATRIX][:results]
        gives += [scratch() for _ in range(results - len(gives))]
        skip = place(x.skip) if states and x.skip is not None else None
        outputs = (*(target.ref for target in gives), *states)
        self._add(
            MatrixCall(function, refs, outputs, when, skip, stack, shared, False, False, noise)
        )

        # Calls that meet state run in the order in which they are written.
        has_state = any(ref.role is Role.STATE for ref in leaves([refs, states]))
        earlier = self._last_with_state if has_state else None
        call = self._mark_last_call(fills, earlier, gives, writes=bool(states))
        self._last_with_state = call if has_state else self._last_with_state
        return [x.mark(markers.matrix_result, call, index) for index in range(results)]

    def between_steps(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        into: Any,
        when: Callable[[int], bool],
        shared: bool,
    ) -> None:
        fills: dict[Operand, Tensor] = {}
        noise: dict[Ref, torch.dtype] = {}

        def place(state: Any) -> Ref:
            if isinstance(state, NoiseOperand):
                return self._place_noise(state, fills, noise)
            if is_symbol(state):
                raise TypeError(at("x.between_steps takes state, not the values of a step"))
            if not isinstance(state, str):
                return self._state_ref(state)
            keeper, name = self._x.keeper, self._x.prefix + state
            if name not in keeper.coded and getattr(keeper.specs.get(name), "per", "") != "element":
                raise ValueError(at(f"{state!r} has not been declared by x.state({state!r})"))
            self.stored.add(name)
            return Ref(Role.STATE, name, "element")

        refs, outputs = map_leaves(place, operands), tuple(map(place, leaves(into)))
        self._add(
            MatrixCall(function, refs, outputs, when, None, False, shared, True, False, noise)
        )
        if fills:  # the step leaves the keys for it
            self._mark_last_call(fills, None, [], writes=True)

    def _place_noise(
        self, operand: NoiseOperand, fills: dict[Operand, Tensor], noise: dict[Ref, torch.dtype]
    ) -> Ref:
        ref = Ref(Role.VALUE, f"{len(self.calls)}.{len(fills)}")
        fills[Operand(ref, torch.int32)], noise[ref] = operand.key, compute_dtype(self._x.dtype)
        return ref

    def _mark_last_call(
        self,
        fills: dict[Operand, Tensor],
        earlier: Tensor | None,
        gives: list[Operand],
        writes: bool,
    ) -> Tensor:
        call = self._x.mark(markers.matrix_call, tuple(fills.values()), earlier)
        fed = [(target, node_of(value)) for target, value in fills.items()]
        node_of(call).meta.update(number=len(self.calls) - 1, fills=fed, gives=gives, writes=writes)
        return call

    def _add(self, call: MatrixCall) -> None:
        if not callable(call.function) or not callable(call.when or call.function):
            raise TypeError(at("a matrix function and its `when` must be functions"))
        if not call.outputs:
            raise ValueError(at("a matrix function must have results, or write `into` state"))
        keeper = self._x.keeper
        if call.when is not None and CLOCK not in keeper.specs:
            keeper.store(CLOCK, keeper.declare(CLOCK, "tensor", 0, torch.int64) + 1)
        held = _held_by(call.function)
        if any(map(is_symbol, held)):
            advice = "pass it as an operand of x.batched, or call x.hyper inside the function"
            raise TypeError(
                at(f"a matrix function cannot use a rule's value from outside: {advice}")
            )
        self.calls.append(call._replace(reads_group=any(each is self._x for each in held)))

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
    return [*found.values()]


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
