"""Puts `max_grad_norm`, `skip_nonfinite` and GradScaler's unscaling in front of the rule.

The arithmetic is in `rules/guard.py`. This chooses its form, and gathers its numbers for each step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from compiled_optim.compiler.program import GradientTransform, transform_numbers
from compiled_optim.engine.groups import Group, is_zero
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.outputs import StepOutputs
from compiled_optim.rules.guard import guard

from . import flat_shards
from .keywords import Number
from .validation import check_number

# What the kernels leave for the optimizer's properties of the same names.
GRAD_NORM = "grad_norm"
SKIPPED_STEPS = "skipped_steps"
# For the message that refuses to step in backward.
DESCRIPTION = "global clipping or skipping (max_grad_norm, skip_nonfinite, fused_unscale)"


class Guard(NamedTuple):
    """It is always a step's first transform."""

    transform: GradientTransform
    # The numbers that last from step to step, and those of this step only.
    settings: dict[str, Any]
    arguments: dict[str, Any]


def start_outputs(
    outputs: StepOutputs, groups: Sequence[Group], max_grad_norm: Number | None, may_skip: bool
) -> None:
    """Both exist before the first step. Groups that come from a pickle have the count so far."""
    if may_skip:
        outputs.set(SKIPPED_STEPS, groups[0].get(SKIPPED_STEPS, 0) if groups else 0)
    if limit_in_use(max_grad_norm, outputs) is not None:
        outputs.set(GRAD_NORM, 0)


def limit_in_use(max_grad_norm: Number | None, outputs: StepOutputs) -> Number | None:
    """A limit that has been in use stays in the kernels at 0, where a graph can follow it."""
    if max_grad_norm is None or (is_zero(max_grad_norm) and GRAD_NORM not in outputs.by_name):
        return None
    return max_grad_norm


def make_guard(
    limit: Number | None, skip_nonfinite: bool, scaled: object | None, is_flattened: bool
) -> Guard:
    """`scaled` is the optimizer that a GradScaler may give its numbers to, if steps take those."""
    settings: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    if limit is not None:
        check_number("max_grad_norm", limit)
        settings["max_grad_norm"] = limit
    if scaled is not None:
        scale = getattr(scaled, "grad_scale", None)
        arguments["grad_scale"] = 1.0 if scale is None else scale
        arguments["found_inf"] = getattr(scaled, "found_inf", 0.0)
    if is_flattened:
        # The kernels see only this rank's pieces, so `with_verdict_of_all_ranks` fills these in.
        if limit is not None:
            arguments["total_norm"] = 0.0
        if skip_nonfinite:
            arguments = {"found_inf": 0.0, **arguments}
    options = (("skip_nonfinite", skip_nonfinite and not is_flattened),)
    transform = GradientTransform(guard, options, (*settings, *arguments))
    return Guard(transform, settings, transform_numbers(0, arguments))


def with_verdict_of_all_ranks(
    inputs: StepInputs, flattened: flat_shards.Flatteners, skip_nonfinite: bool
) -> StepInputs:
    """Give the guard, if there is one, the sums that it cannot take under FSDP1."""
    if not inputs.transforms or inputs.transforms[0].function is not guard:
        return inputs
    found_inf = inputs.arguments.get("0.found_inf", 0.0)
    scale = inputs.arguments.get("0.grad_scale", 1.0)
    norm, found_inf = flat_shards.judge_gradients(
        inputs.params(), flattened, found_inf, skip_nonfinite
    )
    verdict = transform_numbers(0, {"total_norm": norm / scale, "found_inf": found_inf})
    return inputs._replace(arguments={**inputs.arguments, **verdict})
