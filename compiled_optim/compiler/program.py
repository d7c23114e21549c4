"""Composes gradient transforms, a rule and a precision into a program of stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
    """A rule, compiled for one kind of parameter: the stages of a step, and what they keep."""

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
        self._rule = rule
        self._observe = observe
        # For groups that leave it out.
        self._defaults = {"precision": precision} if precision else {}
        self._recorded: dict[ProgramKey, list[tuple[Answers, Program]]] = {}

    def get(self, key: ProgramKey, setting: Setting) -> tuple[Answers, Program]:
        """The program, and the answers about `setting` for which it holds."""
        known = self._recorded.setdefault(key, [])
        for answers, program in known:
            if all(setting.answer(question) == answer for question, answer in answers.items()):
                return answers, program

        x, result = self._record(key, setting, codings={})
        first_answers = x.graph.answers
        # Plain torch functions cannot rewrite codes.
        if codings := x.states.chosen_codings(uncodable=x.matrix_calls.raw_states):
            x, result = self._record(key, setting, codings)
            x.graph.answers.update(first_answers)
        program = _finish(x, result, key)
        answers = x.graph.answers
        # Equal programs become one object, so that tensors of different ranks can share launches.
        program = next((other for _, other in known if other == program), program)
        known.append((answers, program))
        return answers, program

    def _record(
        self, key: ProgramKey, setting: Setting, codings: Mapping[str, Coding]
    ) -> tuple[Recorder, Tensor]:
        """Run a whole step on symbolic tensors. Also return the value that it writes."""
        x = Recorder(setting, key.dtype, key.arithmetic, codings, self._defaults)
        if key.target == WEIGHT:
            _widen_weight(x)
        _apply_transforms(x, key.transforms)

        groups_rule = x.option("rule") if key.target == WEIGHT else None
        x.author = groups_rule if callable(groups_rule) else self._rule
        result = x.author(x)
        if not is_symbol(result):
            raise TypeError(f"a rule must return the new weight, not {result!r}")

        written = _narrow_weight(x, result)
        if self._observe:
            rules_keys = set(x.states.specs)
            self._observe(x, result)
            x.states.make_optional(x.states.specs.keys() - rules_keys)
        if x.states.precision == "master":
            x.states.put(MASTER, result)
        return x, written


def _widen_weight(x: Recorder) -> None:
    """Choose the precision of a 16-bit weight, and give the rule all the bits that are kept."""
    compute = compute_dtype(x.dtype)
    if compute == x.dtype:
        return
    x.states.precision = x.option("precision") or "stochastic"
    if x.states.precision == "master":
        spec = StateSpec("element", "element", compute, optional=True)
        x.weight = read_master(x.states.add(MASTER, spec), x.weight, x.dtype)
    elif x.states.precision == "master24":
        spec = StateSpec("element", "element", torch.int8, optional=True)
        x.weight = corrected(x.weight, x.states.add(CORRECTION, spec), x.dtype)


def _apply_transforms(x: Recorder, transforms: tuple[GradientTransform | None, ...]) -> None:
    for index, transform in enumerate(transforms):
        if transform is not None:
            keywords = transform_numbers(index, {name: name for name in transform.numbers})
            numbers = {keyword: x.step_input(name) for name, keyword in keywords.items()}
            x.author = transform.function
            x.grad = transform.function(x, **dict(transform.options), **numbers)


def _narrow_weight(x: Recorder, result: Tensor) -> Tensor:
    """Round the rule's result as the precision says, and return the value to write."""
    if x.states.precision == "stochastic":
        x.stored_after = x.states.rounded(result, x.dtype)
        return x.stored_after
    if x.states.precision == "master24":
        x.stored_after, correction = with_correction(result, x.dtype, x.states.noise * 2**-16)
        x.states.put(CORRECTION, correction)
        return x.stored_after
    x.stored_after = round_to_nearest(result, x.dtype)
    return result  # the store rounds it in the same way


def _finish(x: Recorder, result: Tensor, key: ProgramKey) -> Program:
    """Add the writes of the weight and the state to a recording, and cut it into stages."""
    graph, states = x.graph, x.states
    is_taken = None if x.skip is None else ~x.skip

    def masked(mask: Tensor | None, new: Tensor, old: Tensor) -> fx.Node:
        return node_of(new if mask is None else torch.where(mask, new, old))

    writes = {Ref(Role.NEXT_INPUT, name): node_of(value) for name, value in x.next_inputs.items()}
    writes[key.target] = masked(is_taken, result, graph.leaf(key.target))
    dtypes = {WEIGHT: x.dtype, GRAD: key.grad_dtype.to_real()}
    for name, value in states.finish().items():
        spec = states.specs[name]
        if spec.per in WIDE:
            ref = Ref(Role.NEXT_INPUT, name)
            dtypes[ref] = x.widest
        else:
            ref = Ref(Role.STATE, name, spec.unit)
            dtypes[ref] = spec.dtype
        mask = is_taken
        if spec.per == "tensor":
            # A pass never meets a tensor without a gradient, but a tensor stage covers them all.
            active = graph.leaf(ACTIVE, torch.bool)
            mask = active if is_taken is None else active & is_taken
        writes[ref] = masked(mask, value, states.old(name))
    for name, spec in states.specs.items():
        if spec.per == SHAPED:
            dtypes[Ref(Role.STATE, name, SHAPED)] = spec.dtype

    stages = lower(graph.fx_graph, writes, compute_dtype(x.dtype), x.widest, dtypes)
    for stage in stages:
        dtypes.update(stage.inputs + stage.outputs)
    specs = {name: spec for name, spec in states.specs.items() if name not in HISTORY_KEYS}
    block = next((coding.block for coding in states.coded.values()), None)
    return Program(
        stages=stages,
        form=Form(frozenset(graph.units), block),
        states={name: spec for name, spec in specs.items() if spec.per not in WIDE},
        numbers={name: spec for name, spec in specs.items() if spec.per in WIDE},
        coded=states.coded,
        dtypes=dtypes,
        matrix_functions=x.matrix_calls.calls,
        exchanges=x.exchanges,
        may_skip=x.skip is not None,
        has_state_bits=x.has("state_bits"),
        reads_listing=x.reads_listing,
        target=key.target,
    )
