"""Composes gradient transforms, a rule and a precision into a program of stages."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from .form import Form
from .lowering import Stage, lower
from .operands import ACTIVE, GRAD, WEIGHT, Ref, Role
from .precision import StochasticRounding, compute_dtype, read_master
from .recorder import Recorder, Setting, StateSpec
from .scopes import annotate

AnyRule = Callable[[Any], Tensor]


class Transform(NamedTuple):
    """A change to the gradient ahead of the rule: `function(step, **options, **numbers)`."""

    function: Callable[..., Tensor]
    options: tuple[tuple[str, Any], ...]
    # The names of the numbers; see `given_to`.
    numbers: tuple[str, ...]
    # The ids of the parameters that it covers, or None for all.
    only: frozenset[int] | None = None


def given_to(index: int, numbers: Mapping[str, Any]) -> dict[str, Any]:
    """A transform's numbers, under names that set them apart from those of the others."""
    return {f"{index}.{name}": value for name, value in numbers.items()}


class Variant(NamedTuple):
    """What a program depends on, beside the answers that its rule gets while it is recorded."""

    transforms: tuple[Transform | None, ...]
    dtype: torch.dtype
    grad_dtype: torch.dtype
    # What the rule's result replaces: the weight, or the gradient.
    target: Ref


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    form: Form
    states: Mapping[str, StateSpec] = field(hash=False)
    # The type of everything that it keeps, reads or writes.
    dtypes: Mapping[Ref, torch.dtype] = field(hash=False)
    may_skip: bool
    target: Ref

    def refs(self, role: Role) -> list[Ref]:
        return [ref for ref in self.dtypes if ref.role is role]

    def state_ref(self, name: str) -> Ref:
        return Ref(Role.STATE, name, self.states[name].per)


Answers = dict[tuple[Any, ...], Any]
_recorded: weakref.WeakKeyDictionary[AnyRule, dict[Variant, list[tuple[Answers, Program]]]]
_recorded = weakref.WeakKeyDictionary()


def get_program(rule: AnyRule, variant: Variant, setting: Setting) -> tuple[Answers, Program]:
    """The program, and the answers about `setting` for which it holds."""
    known = _recorded.setdefault(rule, {}).setdefault(variant, [])
    for answers, program in known:
        if all(setting.answer(question) == answer for question, answer in answers.items()):
            return answers, program
    x = Recorder(setting)
    program = _record(x, rule, variant)
    # Equal programs become one object, so that tensors of different ranks can share launches.
    program = next((other for _, other in known if other == program), program)
    known.append((x.answers, program))
    return x.answers, program


def _record(x: Recorder, rule: AnyRule, variant: Variant) -> Program:
    compute = compute_dtype(variant.dtype)
    is_narrow = compute != variant.dtype and variant.target == WEIGHT
    precision = x.option("precision", "native") if is_narrow else "native"

    if precision == "master":
        x.weight = read_master(x, variant.dtype)
    for index, transform in enumerate(variant.transforms):
        if transform is not None:
            names = given_to(index, {name: name for name in transform.numbers})
            numbers = {name: x.given(given) for given, name in names.items()}
            x.grad = transform.function(x, **dict(transform.options), **numbers)
    result = rule(x)
    if precision == "master":
        x.store(master_weight=result)
    narrow = StochasticRounding(x, variant.dtype) if precision == "stochastic" else None

    dtypes = {WEIGHT: variant.dtype, GRAD: variant.grad_dtype}
    values = {variant.target: result}
    for name, spec in x.states.items():
        ref = Ref(Role.STATE, name, spec.per)
        dtypes[ref] = {
            "element": compute if precision == "master" else variant.dtype,
            "column": compute,
            "tensor": torch.float32 if spec.is_count else torch.float64,
        }[spec.per]
        if name in x.stored:
            values[ref] = x.stored[name]

    go = None if x.skip is None else ~x.skip
    writes = {Ref(Role.CARRIED, name): _node(value) for name, value in x.carried.items()}
    for ref, value in values.items():
        if not isinstance(value, fx.Proxy):
            what = f"store a tensor in {ref.name!r}" if ref.name else "return the new weight"
            raise TypeError(f"a rule must {what}, not {value!r}")
        if narrow and dtypes[ref] == variant.dtype:
            value = narrow(value)
        # A pass never meets a tensor without a gradient, but a tensor stage covers them all.
        mask = go
        if ref.unit == "tensor":
            mask = x.leaf(ACTIVE) if go is None else x.leaf(ACTIVE) & go
        writes[ref] = _node(value if mask is None else torch.where(mask, value, x.leaf(ref)))

    annotate(x.graph)
    for ref, node in writes.items():
        if ref.unit != "element" and (unit := node.meta["unit"]) not in (ref.unit, "tensor"):
            raise TypeError(f"{ref.name!r} is kept per {ref.unit}, but gets one per {unit}")
    stages = lower(x.graph, writes, compute, dtypes)
    dtypes.update(operand for stage in stages for operand in (*stage.inputs, *stage.outputs))
    form = Form(frozenset(x.units))
    return Program(stages, form, x.states, dtypes, x.skip is not None, variant.target)


def _node(value: Tensor) -> fx.Node:
    return cast(fx.Proxy, value).node
