"""Chooses each parameter's program and cohort. Nothing here allocates, moves or writes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .geometry import APART
from .hypers import Group, is_zero
from .program import Answers, Program, Variant, get_program
from .recipe import Job, Recipe
from .recorder import Setting
from .sharding import Sharding, sharding_of
from .slot import (
    Slot,
    check_dtype,
    check_overlap,
    check_storage,
    is_large,
    is_trainable,
    parameter_name,
)

# Ranks above these use the same programs in every built-in rule.
_USUAL_RANKS = range(6)

Nonzero = set[tuple[int, str]]


class Draft(NamedTuple):
    cohorts: list[tuple[list[Slot], Sharding | None]]
    # Every program to compile: those in use, and their siblings for tensors of other ranks.
    programs: set[tuple[Program, torch.device]]
    # For each group, the answers that its programs depend on.
    answers: list[Answers]


def setting_of(group: Group, index: int, ndim: int, nonzero: Nonzero) -> Setting:
    """`nonzero` remembers which numbers have been in use, so that a schedule may pass 0."""
    return Setting(group, ndim, partial(_ever_nonzero, group, index, nonzero))


def _ever_nonzero(group: Group, index: int, nonzero: Nonzero, name: str) -> bool:
    if not is_zero(group[name]):
        nonzero.add((index, name))
    return (index, name) in nonzero


def variant_of(param: Tensor, job: Job) -> Variant:
    transforms = tuple(
        # Which other parameters a transform covers is nothing to this one's program.
        transform._replace(only=None)
        if transform.only is None or id(param) in transform.only
        else None
        for transform in job.transforms
    )
    grad_dtype = getattr(param, "grad_dtype", None) if param.is_leaf else None
    return Variant(transforms, param.dtype.to_real(), (grad_dtype or param.dtype).to_real())


def program_for(
    recipe: Recipe, job: Job, group: Group, param: Tensor, nonzero: bool = False
) -> Program:
    """The program if all numbers have been in use, or else the one that keeps the least state."""
    setting = Setting(group, param.ndim, lambda _: nonzero)
    return get_program(recipe.rule, variant_of(param, job), setting)[1]


def draft(recipe: Recipe, job: Job, nonzero: Nonzero, *, all_trainable: bool, apart: bool) -> Draft:
    """`apart` gives every large tensor a cohort that can step by itself."""
    result = Draft([], set(), [{} for _ in job.groups])
    chosen: dict[Any, Program] = {}
    cohorts: dict[Any, tuple[list[Slot], Sharding | None]] = {}
    for ordinal, index, name, param in _members(job, all_trainable):
        check_dtype(param, name, recipe.allow_complex)
        check_storage(param, name)
        if (grad := param.grad) is not None and (grad.shape, grad.device) != (
            param.shape,
            param.device,
        ):
            raise ValueError(
                f"{name} is {tuple(param.shape)} on {param.device}, "
                f"but its gradient is {tuple(grad.shape)} on {grad.device}"
            )
        group, variant = job.groups[index], variant_of(param, job)
        key = (index, variant, param.ndim, param.device)
        if key not in chosen:
            for ndim in (*_USUAL_RANKS, param.ndim):
                setting = setting_of(group, index, ndim, nonzero)
                answers, chosen[key] = get_program(recipe.rule, variant, setting)
                result.answers[index].update(answers)
                result.programs.add((chosen[key], param.device))
            result.answers[index].pop(("ndim",), None)
        program = chosen[key]
        if param.is_complex() and not program.form.flat:
            raise TypeError(f"{name} is complex, which rules with rows or columns do not support")

        sharding = sharding_of(param, program.form, name)
        slot = Slot(param, ordinal, index, name, program)
        is_table = param.grad is not None and param.grad.is_sparse
        is_huge = param.numel() >= APART[param.device.type] and program.named("tensor_partial")
        is_apart = slot.alone and sharding is None and (apart or is_table or is_huge)
        cohort = (id(program), param.device, sharding, ordinal if is_apart else None)
        cohorts.setdefault(cohort, ([], sharding))[0].append(slot)
    result.cohorts.extend(cohorts.values())
    check_overlap(slot for slots, _ in result.cohorts for slot in slots)
    return result


def _members(job: Job, all_trainable: bool) -> Iterator[tuple[int, int, str, Tensor]]:
    """The parameters that get buffers: frozen ones never do, and large ones when first used."""
    seen: dict[int, str] = {}
    for index, group in enumerate(job.groups):
        for place, param in enumerate(group["params"]):
            name = parameter_name(group, index, place)
            if id(param) in seen:
                raise ValueError(f"{name} is listed twice: it is also {seen[id(param)]}")
            seen[id(param)] = name
            expected = is_trainable(param) and (all_trainable or not is_large(param))
            if expected or param.grad is not None or job.state.get(param):
                yield len(seen) - 1, index, name, param
