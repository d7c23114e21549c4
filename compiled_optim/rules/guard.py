"""What happens to the raw gradient before any rule: unscaling, clipping and skipping."""

import torch
from torch import Tensor

from .step import FullStep


def guard(
    x: FullStep,
    *,
    skip_nonfinite: bool,
    max_grad_norm: Tensor | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    total_norm: Tensor | None = None,
) -> Tensor:
    """Return the gradient that the rule steps on. `total_norm` stands in for the sum here."""
    g = x.unclipped = x.grad if grad_scale is None else x.grad * (1 / grad_scale)

    faults = [] if found_inf is None else [found_inf]
    if skip_nonfinite:
        # Counted apart from the norm, which a large finite gradient can overflow.
        nonfinite = x.sum(torch.where(g.abs() < torch.inf, torch.zeros_like(g), 1.0))
        faults.append(x.sum_over_tensors(nonfinite))

    if max_grad_norm is not None:
        norm = x.sum_over_tensors(x.sum(g * g)).sqrt() if total_norm is None else total_norm
        x.set_next_input("grad_norm", norm)
        g = g * torch.where(max_grad_norm == 0, 1.0, (max_grad_norm / (norm + 1e-6)).clamp(max=1))

    if faults:
        skip = sum(faults[1:], faults[0]) > 0
        skipped = x.step_input("skipped_steps")
        x.set_next_input("skipped_steps", torch.where(skip, skipped + 1, skipped))
        x.skip_if(skip)
    return g
