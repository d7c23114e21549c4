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

from .inputs import Algorithm, StepInputs
from .matrices import batch_key, batch_length
from .storage.hypers import Group, is_zero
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

# By a group's id, which of its numbers have been in use. A schedule may pass through 0.
Nonzero = dict[int, set[str]]
MOST_TENSORS, MOST_GROUPS = 1_000_000, 20_000


class Arrangement(NamedTuple):
    cohorts: list[tuple[list[Slot], Sharding | None]]
    # For each group, the answers that its programs depend on.
    answers: list[Answers]


def options_of(group: Group) -> Group:
    """Tracing leaves cycles behind, which would keep the parameters until a collection."""
    return {key: value for key, value in group.items() if key != "params"}


def setting_of(group: Group, shape: Sequence[int], in_use: set[str]) -> Setting:
    return Setting(group, shape, partial(_ever_nonzero, group, in_use))


def _is_channels_last(param: Tensor) -> bool:
    is_candidate = param.ndim > 3 and param.layout == torch.strided and not param.is_contiguous()
    return is_candidate and param.detach().movedim(1, -1).is_contiguous()


def _ever_nonzero(group: Group, names: set[str], name: str) -> bool:
    if not is_zero(group[name]):
        names.add(name)
    return name in names


def variant_of(param: Tensor, algorithm: Algorithm, inputs: StepInputs) -> ProgramKey:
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
    return algorithm.programs.get(variant_of(param, algorithm, inputs), setting)[1]


def check_counts(tensors: int, groups: int) -> None:
    for count, most, what in ((tensors, MOST_TENSORS, "tensors"), (groups, MOST_GROUPS, "groups")):
        if count > most:
            raise ValueError(f"an optimizer takes at most {most:,} {what}, not {count:,}")


def arrange(
    algorithm: Algorithm,
    inputs: StepInputs,
    params: Sequence[Tensor],
    nonzero: Nonzero,
    all_trainable: bool,
    apart: bool = False,
) -> Arrangement:
    """`apart` gives every large tensor a cohort that can step by itself."""
    check_counts(len(params), len(inputs.groups))
    result = Arrangement([], [{} for _ in inputs.groups])
    chosen: dict[Any, Program] = {}
    batched: Counter[Any] = Counter()
    cohorts: dict[Any, tuple[list[Slot], Sharding | None]] = {}
    for param_index, index, name, param in _members(algorithm, inputs, all_trainable):
        check_dtype(param, name, algorithm.allow_complex)
        check_storage(param, name)
        grad = param.grad
        if grad is not None and (grad.shape, grad.device) != (param.shape, param.device):
            raise ValueError(
                f"{name} is {tuple(param.shape)} on {param.device}, "
                f"but its gradient is {tuple(grad.shape)} on {grad.device}"
            )
        variant = variant_of(param, algorithm, inputs)
        key = (index, variant, param.shape, is_channels_last := _is_channels_last(param))
        if key not in chosen:
            group = inputs.groups[index]
            in_use = nonzero.setdefault(id(group), set())
            setting = setting_of(options_of(group), param.shape, in_use)
            setting = setting._replace(is_channels_last=is_channels_last)
            answers, chosen[key] = algorithm.programs.get(variant, setting)
            result.answers[index].update(item for item in answers.items() if item[0][0] != "shape")
        program = chosen[key]
        if param.is_complex() and (program.matrix_functions or not program.form.flat):
            raise TypeError(f"{name} is complex, which rules with rows or columns do not support")

        sharding = sharding_of(param, program, name)
        is_table = grad is not None and grad.is_sparse
        is_apart = (apart or is_table) and sharding is None and is_large(param)
        device = private.local_shard(param).device
        cohort: Any = (id(program), device, sharding, param_index if is_apart else None)
        slot = Slot(params, param_index, index, name, program)
        if program.matrix_functions:
            cohort += batch_key(slot)
            batched[cohort] += 1
            length = batch_length(slot, sharding, algorithm.process_group)
            cohort += ((batched[cohort] - 1) // length,)
        cohorts.setdefault(cohort, ([], sharding))[0].append(slot)
    for slots, _ in cohorts.values():
        # Equal rows share a launch, and equal tensors an eager operation.
        slots.sort(key=lambda slot: (slot.folded[1:], slot.layout))
    # A user's matrix function may raise, so it runs before anything else is written.
    result.cohorts.extend(
        sorted(cohorts.values(), key=lambda c: not c[0][0].program.matrix_functions)
    )
    return result


def _members(
    algorithm: Algorithm, inputs: StepInputs, all_trainable: bool
) -> Iterator[tuple[int, int, str, Tensor]]:
    """The parameters that get buffers: frozen ones never do, and large ones when first used."""
    seen: dict[int, str] = {}
    indices = itertools.count()
    has_members, reserve = False, []
    for index, group in enumerate(inputs.groups):
        members: list[tuple[int, int, str, Tensor]] = []
        others = members.copy()
        for place, param in enumerate(group["params"]):
            name, param_index = parameter_name(group, index, place), next(indices)
            if id(param) in seen:
                raise ValueError(f"{name} is listed twice: it is also {seen[id(param)]}")
            seen[id(param)] = name
            expected = is_trainable(param) and (all_trainable or not is_large(param))
            if expected or param.grad is not None:
                members.append((param_index, index, name, param))
            elif can_be_trained(param):
                (members if inputs.state.get(param) else others).append(
                    (param_index, index, name, param)
                )
        if others and not members and algorithm.target == WEIGHT:
            # The groups' own numbers advance in every step, and some tensor must compute them.
            smallest = min(others, key=lambda member: member[3].numel())
            numbers = program_for(algorithm, inputs, group, smallest[3]).numbers.values()
            members = [smallest] * any(spec.per == "group" for spec in numbers)
            reserve += [smallest] * bool(numbers)
        has_members |= bool(members)
        yield from members
    if reserve and not has_members:
        yield min(reserve, key=lambda member: member[3].numel())
