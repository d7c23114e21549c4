"""What a CUDA graph cannot hold, and what to write instead."""

import os
from typing import NamedTuple

from torch.optim import Optimizer

from compiled_optim.graphs import frames


class Obstacle(NamedTuple):
    cause: str
    advice: str


READ = Obstacle(
    "it reads a tensor's value on the host",
    "Return the tensor and read it after the call. For an `if`, use torch.where.",
)
SHAPE = Obstacle(
    "it makes a tensor whose shape depends on data",
    "Keep every element, and multiply by the mask or use torch.where.",
)
UPLOAD = Obstacle(
    "it copies data from the host to the device",
    "Make the tensor outside the function, or pass it as an argument. For a constant, use "
    "torch.full, fill_ or index_fill_.",
)
PASSING_NUMBER = Obstacle(
    "it steps an optimizer with hyper-parameters that it then changes",
    "Set them outside the function, or make them tensors on the device and change those in place.",
)
ON_HOST = Obstacle(
    "it changes a tensor on the CPU, or draws random numbers there, anew at each call",
    "Keep that tensor on the model's device, or pass it as an argument.",
)
OTHER_DEVICE = Obstacle("it works on a second device", "Give each device a function of its own.")
NORMAL = Obstacle(
    "it calls torch.normal, which checks a tensor `std` on the host",
    "Use a distribution's rsample(), or mean + std * torch.randn_like(mean).",
)
_TORCH_OPTIMIZER = Obstacle(
    "it steps an optimizer that is not capturable, and so counts or decides on the host",
    "Use compiled_optim.convert(optimizer), or give torch's capturable=True if it takes that.",
)
CHECKED_FACTORS = Obstacle(
    "it checks on the host whether a matrix could be factorised",
    "Use torch.linalg's cholesky_ex, inv_ex or solve_ex. Give MultivariateNormal the factor of "
    "cholesky_ex as scale_tril=.",
)
SPECTRUM = Obstacle(
    "it finds eigenvalues or singular values, for which torch reads on the host",
    "Do that outside the function, and pass the result as an argument.",
)
UNSEEN_KERNEL = Obstacle(
    "it reads a tensor that no operation has written, so a kernel has been called past torch",
    "Register that kernel with torch.library.custom_op, or leave out compile=True.",
)
# Better advice, where the obstacle lies in one of torch's files.
_BY_FILE = {
    "torch/optim/lr_scheduler.py": Obstacle(READ.cause, "Step the scheduler after the call."),
    "torch/optim/swa_utils.py": Obstacle(
        READ.cause, "Give the optimizer ema_decay=, or average with lerp_() in the function."
    ),
    "torch/optim/": _TORCH_OPTIMIZER,
    "torch/amp/grad_scaler.py": Obstacle(
        "it lets GradScaler read a tensor's value on the host",
        "Give the optimizer fused_unscale=True, and call get_scale() outside the function.",
    ),
    "torch/distributions/": Obstacle(
        "it lets a distribution check its arguments on the host",
        "Give the distribution validate_args=False.",
    ),
}


def explained(obstacle: Obstacle, inside: list[frames.SourceLine]) -> Obstacle:
    """The obstacle with better advice, if it lies in a part of torch that has some.

    `inside` has the lines that the user's line has led to, from the innermost outward.
    """
    if obstacle not in (READ, ON_HOST):
        return obstacle
    for line in inside:
        for part, better in _BY_FILE.items():
            if part in line.filename.replace(os.sep, "/"):
                is_validation = line.function in ("__init__", "_validate_sample")
                return obstacle if "distributions" in part and not is_validation else better
    return obstacle


def of_optimizer(optimizer: Optimizer) -> Obstacle | None:
    is_capturable = all(group.get("capturable", True) for group in optimizer.param_groups)
    return None if is_capturable else _TORCH_OPTIMIZER
