"""Chooses each parameter's program and cohort. Nothing here allocates, moves or writes."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.operands import WEIGHT
from compiled_optim.compiler.program import Program, ProgramKey
from compiled_optim.compiler.setting import Answers, Setting
from compiled_optim.devices import arithmetic_of

from .groups import Group, is_zero, options_of
from .inputs import Algorithm, StepInputs
from .matrices import batch_key, batch_length
from .storage.sharding import Sharding, sharding_of
from .storage.slot import (
    Slot,
    can_be_trained,
    check_dtype,
    check_storage,
    is_large,
    is_trainable,
    parameter_name,
)

MOST_TENSORS, MOST_GROUPS = 1_000_000, 20_000


class NumbersInUse:
    """Which numbers of each group have ever been other than 0. A schedule may pass through 0."""

    def __init__(self) -> None:
        self._by_group_id: dict[int, set[str]] = {}

    def of(self, group: Group) -> set[str]:
        return self._by_group_id.setdefault(id(group), set())

    def keep_only(self, groups: Sequence[Group]) -> None:
        self._by_group_id = {id(group): self.of(group) for group in groups}


class Arrangement(NamedTuple):
    cohorts: list[tuple[list[Slot], Sharding | None]]
    # For each group, the answers that its programs depend on.
    answers: list[Answers]
    in_use: NumbersInUse


class _Member(NamedTuple):
    param_index: int
    group: int
    name: str
    param: Tensor


def setting_of(group: Group, shape: Sequence[int], in_use: NumbersInUse) -> Setting:
    options = options_of(group)
    return Setting(options, shape, partial(_ever_nonzero, options, in_use.of(group)))


def _is_channels_last(param: Tensor) -> bool:
    is_candidate = param.ndim > 3 and param.layout == torch.strided and not param.is_contiguous()
    return is_candidate and param.detach().movedim(1, -1).is_contiguous()


def _ever_nonzero(group: Group, names: set[str], name: str) -> bool:
    if not is_zero(group[name]):
        names.add(name)
    return name in names


def program_key_of(param: Tensor, algorithm: Algorithm, inputs: StepInputs) -> ProgramKey:
    transforms = tuple(
        # Which other parameters a transform covers is nothing to this one's program.
        transform._replace(only=None)
        if transform.only is None or id(param) in transform.only
        else None
        for transform in inputs.transforms
    )
    return ProgramKey(
        transforms, param.dtype, _grad_dtype(param), arithmetic_of(param.device), algorithm.target
    )


def _grad_dtype(param: Tensor) -> torch.dtype:
    if (param.is_leaf or param.retains_grad) and (grad := param.grad) is not None:
        return grad.dtype
    declared = getattr(param, "grad_dtype", param.dtype) if param.is_leaf else param.dtype
    # None allows any dtype, and a step in backward must be planned before the gradients come.
    return declared or torch.promote_types(param.dtype, torch.float32)


def program_for(
    algorithm: Algorithm, inputs: StepInputs, group: Group, param: Tensor, nonzero: bool = False
) -> Program:
    """The program if all numbers have been in use, or else the one that keeps the least state."""
    setting = Setting(options_of(group), param.shape, lambda _: nonzero, _is_channels_last(param))
    return algorithm.programs.get(program_key_of(param, algorithm, inputs), setting)[1]


def check_counts(tensors: int, groups: int) -> None:
    for count, most, what in ((tensors, MOST_TENSORS, "tensors"), (groups, MOST_GROUPS, "groups")):
        if count > most:
            raise ValueError(f"an optimizer takes at most {most:,} {what}, not {count:,}")


def arrange(
    algorithm: Algorithm,
    inputs: StepInputs,
    params: Sequence[Tensor],
    in_use: NumbersInUse,
    all_trainable: bool,
    separate_large: bool = False,
) -> Arrangement:
    """`separate_large` gives every large tensor a cohort that can step by itself."""
    check_counts(len(params), len(inputs.groups))
    answers: list[Answers] = [{} for _ in inputs.groups]
    programs: dict[Any, Program] = {}
    batched: Counter[Any] = Counter()
    cohorts: dict[Any, tuple[list[Slot], Sharding | None]] = {}
    for param_index, group, name, param in _members(algorithm, inputs, all_trainable):
        _check_param(param, name, algorithm.allow_complex)
        program_key = program_key_of(param, algorithm, inputs)
        is_channels_last = _is_channels_last(param)
        case = group, program_key, param.shape, is_channels_last
        if case not in programs:
            setting = setting_of(inputs.groups[group], param.shape, in_use)
            setting = setting._replace(is_channels_last=is_channels_last)
            own, programs[case] = algorithm.programs.get(program_key, setting)
            answers[group].update({asked: own[asked] for asked in own if asked[0] != "shape"})
        program = programs[case]
        if param.is_complex() and (program.matrix_functions or not program.form.flat):
            raise TypeError(f"{name} is complex, which rules with rows or columns do not support")

        sharding = sharding_of(param, program, name)
        is_table = param.grad is not None and param.grad.is_sparse
        is_alone = (separate_large or is_table) and sharding is None and is_large(param)
        device = private.local_shard(param).device
        cohort: Any = (id(program), device, sharding, param_index if is_alone else None)
        slot = Slot(params, param_index, group, name, program)
        if program.matrix_functions:
            cohort += batch_key(slot)
            batch_number = batched[cohort] // batch_length(slot, sharding, algorithm.process_group)
            batched[cohort] += 1
            cohort += (batch_number,)
        cohorts.setdefault(cohort, ([], sharding))[0].append(slot)

    for slots, _ in cohorts.values():
        # Equal rows share a launch, and equal tensors an eager operation.
        slots.sort(key=lambda slot: (slot.folded[1:], slot.layout))
    return Arrangement(sorted(cohorts.values(), key=_matrix_functions_first), answers, in_use)


def _matrix_functions_first(cohort: tuple[list[Slot], Sharding | None]) -> bool:
    """A user's matrix function may raise, so it runs before anything else is written."""
    slots, _ = cohort
    return not slots[0].program.matrix_functions


def _check_param(param: Tensor, name: str, allow_complex: bool) -> None:
    check_dtype(param, name, allow_complex)
    check_storage(param, name)
    grad = param.grad
    if grad is not None and (grad.shape, grad.device) != (param.shape, param.device):
        raise ValueError(
            f"{name} is {tuple(param.shape)} on {param.device}, "
            f"but its gradient is {tuple(grad.shape)} on {grad.device}"
        )


def _members(algorithm: Algorithm, inputs: StepInputs, all_trainable: bool) -> Iterator[_Member]:
    """The parameters that get buffers: frozen ones never do, and large ones when first used.

    The numbers that a rule keeps in the groups advance in every step, and some tensor must compute
    them. Where there would be none, the smallest idle one joins.
    """
    names: dict[int, str] = {}
    param_indices = itertools.count()
    has_members = False
    spares: list[_Member] = []
    for index, group in enumerate(inputs.groups):
        members, idle = [], []
        for place, param in enumerate(group["params"]):
            name = parameter_name(group, index, place)
            if id(param) in names:
                raise ValueError(f"{name} is listed twice: it is also {names[id(param)]}")
            names[id(param)] = name
            member = _Member(next(param_indices), index, name, param)
            is_expected = is_trainable(param) and (all_trainable or not is_large(param))
            if (
                is_expected
                or param.grad is not None
                or (can_be_trained(param) and inputs.state.get(param))
            ):
                members.append(member)
            elif can_be_trained(param):
                idle.append(member)
        if idle and not members and algorithm.target == WEIGHT:
            smallest = min(idle, key=_size)
            numbers = program_for(algorithm, inputs, group, smallest.param).numbers.values()
            if any(spec.per == "group" for spec in numbers):
                members.append(smallest)
            elif numbers:
                spares.append(smallest)
        has_members |= bool(members)
        yield from members
    if spares and not has_members:
        yield min(spares, key=_size)


def _size(member: _Member) -> int:
    return member.param.numel()
