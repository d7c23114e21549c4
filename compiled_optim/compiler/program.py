"""Composes gradient transforms, a rule and a precision into a program of stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compiled_optim.devices import Arithmetic

from .calls import MatrixCall
from .codes import Coding
from .form import Form
from .lowering import Stage, lower
from .noise import HISTORY_KEYS
from .operands import ACTIVE, GRAD, WEIGHT, Ref, Role
from .precision import (
    CORRECTION,
    MASTER,
    compute_dtype,
    corrected,
    read_master,
    round_to_nearest,
    with_correction,
)
from .recorder import Recorder
from .setting import Answers, Setting
from .states import SHAPED, WIDE, StateSpec
from .tracing import is_symbol, node_of

AnyRule = Callable[[Any], Tensor]


class GradientTransform(NamedTuple):
    """A change to the gradient ahead of the rule: `function(step, **options, **numbers)`."""

    function: Callable[..., Tensor]
    options: tuple[tuple[str, Any], ...]
    # The names of the numbers; see `transform_numbers`.
    numbers: tuple[str, ...]
    # The ids of the parameters that it covers, or None for all.
    only: frozenset[int] | None = None


def transform_numbers(index: int, numbers: Mapping[str, Any]) -> dict[str, Any]:
    """A transform's numbers, under names that set them apart from those of the others."""
    return {f"{index}.{name}": value for name, value in numbers.items()}


class ProgramKey(NamedTuple):
    """What a program depends on, beside the answers that its rule gets while it is recorded."""

    transforms: tuple[GradientTransform | None, ...]
    dtype: torch.dtype
    grad_dtype: torch.dtype
    arithmetic: Arithmetic
    # What the rule's result replaces: the weight, or the gradient.
    target: Ref


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    form: Form
    # What it keeps in a parameter's state, and the numbers that it keeps in the groups.
    states: Mapping[str, StateSpec] = field(hash=False)
    numbers: Mapping[str, StateSpec] = field(hash=False)
    # The state that is kept in codes.
    coded: Mapping[str, Coding] = field(hash=False)
    # The type of everything that it keeps, reads or writes.
    dtypes: Mapping[Ref, torch.dtype] = field(hash=False)
    matrix_functions: list[MatrixCall] = field(hash=False)
    # For each sum over tensors, a key. The terms of all programs with an equal key add up.
    exchanges: list[Any] = field(hash=False)
    may_skip: bool
    has_state_bits: bool
    reads_listing: bool
    target: Ref

    def refs(self, role: Role) -> list[Ref]:
        return [ref for ref in self.dtypes if ref.role is role]

    def state_ref(self, name: str) -> Ref:
        return Ref(Role.STATE, name, self.states[name].unit)


class Programs:
    """One optimizer's programs. They are not shared, since a callable may change in between.

    A group's callable "rule" replaces `rule`. `observe` gets the step and the new weight.
    """

    def __init__(
        self,
        rule: AnyRule,
        observe: Callable[[Any, Tensor], None] | None = None,
        precision: str | None = None,
    ) -> None:
        self._rule, self._observe = rule, observe
        # For groups that leave it out.
        self._defaults = {"precision": precision} if precision else {}
        self._recorded: dict[ProgramKey, list[tuple[Answers, Program]]] = {}

    def get(self, variant: ProgramKey, setting: Setting) -> tuple[Answers, Program]:
        """The program, and the answers about `setting` for which it holds."""
        known = self._recorded.setdefault(variant, [])
        for answers, program in known:
            if all(setting.answer(question) == answer for question, answer in answers.items()):
                return answers, program
        x, result = self._record(variant, setting, {})
        if codings := x.keeper.chosen_codings():
            asked, (x, result) = x.answers, self._record(variant, setting, codings)
            x.answers.update(asked)
        program = _finish(x, result, variant)
        # Equal programs become one object, so that tensors of different ranks can share launches.
        program = next((other for _, other in known if other == program), program)
        known.append((x.answers, program))
        return x.answers, program

    def _record(
        self, variant: ProgramKey, setting: Setting, codings: Mapping[str, Coding]
    ) -> tuple[Recorder, Tensor]:
        x = Recorder(setting, variant.dtype, variant.arithmetic, codings)
        x.defaults = self._defaults
        return x, self._run(x, variant)

    def _run(self, x: Recorder, variant: ProgramKey) -> Tensor:
        keeper, compute = x.keeper, compute_dtype(x.dtype)
        if compute != x.dtype and variant.target == WEIGHT:
            keeper.precision = x.option("precision") or "stochastic"
        if keeper.precision == "master":
            spec = StateSpec("element", "element", compute, optional=True)
            x.weight = read_master(keeper.add(MASTER, spec), x.weight, x.dtype)
        elif keeper.precision == "master24":
            spec = StateSpec("element", "element", torch.int8, optional=True)
            x.weight = corrected(x.weight, keeper.add(CORRECTION, spec), x.dtype)
        for index, transform in enumerate(variant.transforms):
            if transform is not None:
                names = transform_numbers(index, {name: name for name in transform.numbers})
                numbers = {name: x.given(given) for given, name in names.items()}
                x.author = transform.function
                x.grad = transform.function(x, **dict(transform.options), **numbers)

        own = x.option("rule") if variant.target == WEIGHT else None
        x.author = own if callable(own) else self._rule
        result = x.author(x)
        if not is_symbol(result):
            raise TypeError(f"a rule must return the new weight, not {result!r}")
        if keeper.precision == "stochastic":
            x.stored_after = written = keeper.rounded(result, x.dtype)
        elif keeper.precision == "master24":
            written, correction = with_correction(result, x.dtype, keeper.noise * 2**-16)
            x.stored_after = written
            keeper.put(CORRECTION, correction)
        else:
            x.stored_after, written = round_to_nearest(result, x.dtype), result
        if self._observe:
            own_keys = set(keeper.specs)
            self._observe(x, result)
            for key in keeper.specs.keys() - own_keys:
                keeper.specs[key] = replace(keeper.specs[key], optional=True)
        if keeper.precision == "master":
            keeper.put(MASTER, result)
        return written


def _finish(x: Recorder, result: Tensor, variant: ProgramKey) -> Program:
    keeper, go = x.keeper, None if x.skip is None else ~x.skip

    def unless_skipped(new: Tensor, old: Tensor, mask: Tensor | None = go) -> fx.Node:
        return node_of(new if mask is None else torch.where(mask, new, old))

    writes = {Ref(Role.CARRIED, name): node_of(value) for name, value in x.carried.items()}
    writes[variant.target] = unless_skipped(result, x.leaf(variant.target))
    dtypes = {WEIGHT: x.dtype, GRAD: variant.grad_dtype.to_real()}
    for key, value in keeper.finish().items():
        spec, mask = keeper.specs[key], go
        ref = Ref(Role.CARRIED, key) if spec.per in WIDE else Ref(Role.STATE, key, spec.unit)
        if spec.per == "tensor":
            # A pass never meets a tensor without a gradient, but a tensor stage covers them all.
            active = x.leaf(ACTIVE, torch.bool)
            mask = active if go is None else active & go
        dtypes[ref] = x.widest if spec.per in WIDE else spec.dtype
        writes[ref] = unless_skipped(value, keeper.old(key), mask)
    for key, spec in keeper.specs.items():
        if spec.per == SHAPED:
            dtypes[Ref(Role.STATE, key, SHAPED)] = spec.dtype

    stages = lower(x.graph, writes, compute_dtype(x.dtype), x.widest, dtypes)
    dtypes.update(operand for stage in stages for operand in (*stage.inputs, *stage.outputs))
    specs = {key: spec for key, spec in keeper.specs.items() if key not in HISTORY_KEYS}
    return Program(
        stages,
        Form(frozenset(x.units), next((coding.block for coding in keeper.coded.values()), None)),
        {key: spec for key, spec in specs.items() if spec.per not in WIDE},
        {key: spec for key, spec in specs.items() if spec.per in WIDE},
        keeper.coded,
        dtypes,
        x.callouts.calls,
        x.exchanges,
        x.skip is not None,
        x.has("state_bits"),
        x.reads_listing,
        variant.target,
    )
