"""Composes gradient transforms, a rule and a precision into a program of stages."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from .geometry import Form
from .lowering import Stage, lower
from .precision import StochasticRounding, compute_dtype, read_master
from .recorder import Recorder, Ref, Setting, StateSpec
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


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    form: Form
    states: Mapping[str, StateSpec] = field(hash=False)
    dtypes: Mapping[Ref, torch.dtype] = field(hash=False)
    may_skip: bool
    # Which of "weight" and "grad" it writes.
    target: str

    def named(self, role: str) -> list[Any]:
        return list(dict.fromkeys(name for stage in self.stages for name in stage.named(role)))

    def state_ref(self, name: str) -> Ref:
        return Ref(f"{self.states[name].per}_state", name)


def keep_gradient(x: Recorder) -> Tensor:
    """The rule of a program that only rewrites gradients, for an optimizer from elsewhere."""
    return x.grad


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
    target = Ref("grad" if rule is keep_gradient else "weight")
    is_narrow = compute != variant.dtype and target.role == "weight"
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

    dtypes = {Ref("weight"): variant.dtype, Ref("grad"): variant.grad_dtype}
    values = {target: result}
    for name, spec in x.states.items():
        ref = Ref(f"{spec.per}_state", name)
        dtypes[ref] = {
            "element": compute if precision == "master" else variant.dtype,
            "column": compute,
            "tensor": torch.float32 if spec.is_count else torch.float64,
        }[spec.per]
        if name in x.stored:
            values[ref] = x.stored[name]

    active = x.leaf(Ref("active"))
    go = active if x.skip is None else active & ~x.skip
    writes = {Ref("carried", name): _node(value) for name, value in x.carried.items()}
    for ref, value in values.items():
        if not isinstance(value, fx.Proxy):
            what = f"store a tensor in {ref.name!r}" if ref.name else "return the new weight"
            raise TypeError(f"a rule must {what}, not {value!r}")
        if narrow and dtypes[ref] == variant.dtype:
            value = narrow(value)
        writes[ref] = _node(torch.where(go, value, x.leaf(ref)))

    annotate(x.graph)
    for name, spec in x.states.items():
        node = writes.get(Ref(f"{spec.per}_state", name))
        if node is not None and node.meta["unit"] != spec.per:
            raise TypeError(
                f"{name!r} is kept per {spec.per}, but gets one per {node.meta['unit']}"
            )
    form = Form(frozenset(x.units))
    stages = lower(x.graph, writes, form, compute, dtypes)
    return Program(stages, form, x.states, dtypes, x.skip is not None, target.role)


def _node(value: Tensor) -> fx.Node:
    return cast(fx.Proxy, value).node
