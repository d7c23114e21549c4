"""The keywords that every optimizer takes, and their one description."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from compiled_optim.engine.compile_mode import Compile

Precision = Literal["native", "stochastic", "master", "master24"]
StateBits = Literal[32, 16, 8]
Number = float | Tensor
_Class = TypeVar("_Class", bound=type)


class Extras(TypedDict, total=False):
    """Keywords that every optimizer takes:
    compile: True compiles or raises, and False runs eagerly. "background" runs eagerly until
        the kernels are built. None, the default, reads COMPILED_OPTIM_COMPILE, and else
        compiles, or warns once and runs eagerly.
    max_grad_norm: Clip the gradients' total norm inside the step, and leave that norm in
        `grad_norm`. None and 0 mean not to.
    skip_nonfinite: Write nothing in a step that has an inf or NaN gradient, and count it in
        `skipped_steps`.
    fused_unscale: Let GradScaler leave unscaling and skipping to the step, with no host sync.
        `fused=True` does that too, from the first step that a scaler takes.
    precision: How bf16 and fp16 weights are kept: "stochastic" rounds at random, "master" keeps
        a float32 copy, "master24" one byte of the lost bits, and "native" rounds as torch does.
        None means "stochastic".
    seed: Seeds stochastic rounding.
    state_bits: Keep each element of state in 32, 16 or 8 bits. None follows the weight.
    ema_decay: Keep an average of the weights, a ← decay·a + (1 − decay)·p, for `ema_weights()`.
        `average_buffers(model)` adds BatchNorm's statistics and the like.
    track_norms: Leave each tensor's gradient, update and weight norms in `norms`.
    flatten: Whether small weights move into a flat buffer. None means only for eager steps.
    process_group: Ranks that have the same gradients and take the same steps, as under DDP. They
        share the matrix work of Muon, NorMuon, SOAP, Kron or a rule. None means not to share.
    """

    compile: Compile
    max_grad_norm: Number | None
    skip_nonfinite: bool
    fused_unscale: bool
    flatten: bool | None
    precision: Precision | None
    seed: int
    state_bits: StateBits | None
    ema_decay: Number | None
    track_norms: bool
    process_group: ProcessGroup | None


def with_group_keywords(
    defaults: Mapping[str, Any],
    precision: Precision | None,
    seed: int,
    state_bits: StateBits | None,
    ema_decay: Number | None,
    track_norms: bool,
) -> dict[str, Any]:
    """Add those keywords that a group may set for itself. All but `seed` get a key only if used."""
    defaults = {**defaults, "seed": seed or defaults.get("seed", seed)}
    if track_norms:
        defaults["track_norms"] = True
    given = {"precision": precision, "state_bits": state_bits, "ema_decay": ema_decay}
    return defaults | {name: value for name, value in given.items() if value is not None}


def with_shared_keywords(cls: _Class) -> _Class:
    """End the class's docstring with the description of `Extras`, for `help`."""
    if cls.__doc__ and Extras.__doc__:
        shared = inspect.cleandoc(Extras.__doc__).replace("\n", "\n    ")
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\n{shared}"
    return cls
