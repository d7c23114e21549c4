"""Holds an optimizer's interpreted CUDA kernels to the eager path."""

from typing import NamedTuple

import torch

from tests.kernels.triton_check import simulation
from tests.support import assert_matches, make_params, run_steps
from tests.table import BY_NAME, TABLE, Config, select

# Whole tiles with a tail and without, rows that are and are not a multiple of 16 long, two tensors
# with equal rows, rows longer than a thread block, a scalar and an empty tensor.
SHAPES = [
    (2, 1024),
    (37, 48),
    (19, 33),
    (7,),
    (18, 48),
    (),
    (0, 4),
    (3, 2, 16),
    (2, 3, 5),
    (1, 300),
]
# Large enough for their state to be narrowed.
NARROW_SHAPES = {16: [(90, 48), (130, 33), (7,)], 8: [(3, 100), (2, 128), (7,)]}


class Case(NamedTuple):
    config: Config
    dtype: torch.dtype = torch.float32
    extras: dict = {}  # noqa: RUF012


_ADAMW = BY_NAME["adamw"]
_GUARDS = dict(max_grad_norm=1.0, skip_nonfinite=True)
CASES = {config.name: Case(config) for config in TABLE} | {
    "adamw+clip": Case(_ADAMW, extras=dict(max_grad_norm=1.0)),
    "adamw+clip+skip": Case(_ADAMW, extras=_GUARDS),
    "adamw+clip+skip+unscale": Case(_ADAMW, extras=_GUARDS | dict(fused_unscale=True)),
    "adamw+bf16": Case(_ADAMW, torch.bfloat16, dict(precision="native")),
    "adamw+bf16-stochastic": Case(_ADAMW, torch.bfloat16),
    "adamw+bf16-master": Case(_ADAMW, torch.bfloat16, dict(precision="master")),
    "adamw+fp16-stochastic": Case(_ADAMW, torch.float16, dict(precision="stochastic", eps=1e-3)),
    "adamw+float64": Case(_ADAMW, torch.float64),
    "adamw+16-bits": Case(_ADAMW, extras=dict(state_bits=16)),
    "adamw+8-bits": Case(_ADAMW, extras=dict(state_bits=8)),
    "adamw+8-bits+bf16": Case(_ADAMW, torch.bfloat16, dict(state_bits=8)),
    "adamw+8-bits+master24": Case(_ADAMW, torch.bfloat16, dict(state_bits=8, precision="master24")),
    "lamb+8-bits": Case(BY_NAME["lamb"], extras=dict(state_bits=8)),
    "adamw+average+norms": Case(_ADAMW, extras=dict(ema_decay=0.5, track_norms=True)),
    "adafactor+bf16": Case(BY_NAME["adafactor"], torch.bfloat16),
    "lamb+clip": Case(BY_NAME["lamb"], extras=dict(max_grad_norm=1.0)),
}

# One for each kind of CUDA kernel. The suite builds these, and tools/check-kernels all of `CASES`.
SAMPLE = select(
    "adamw",  # no sums
    "lamb",  # sums over a tensor
    "adafactor",  # sums over rows and columns
    "agc-sgd",  # sums over slices
    "prodigy",  # sums over all tensors
    "delta-adagrad",  # reads the loss
    "muon",  # passes before and after a matrix function
    "kron",  # random draws
    "sparse-lamb",  # rows that are left out
    "sparse-adam",  # elements that are left out
)


def three_steps(config, opt, params):
    """The second lacks some gradients."""
    run_steps(config, opt, params, range(1, 4))


def compare(case, shapes=None, make=make_params, train=three_steps):
    """Return the interpreted optimizer, the eager one and the launches."""
    config, dtype, extras = case
    shapes = shapes or NARROW_SHAPES.get(extras.get("state_bits"), SHAPES)

    def run(compile):
        params = make(shapes, dtype)
        opt = config.build(config.groups(params), compile, **extras)
        simulation.wait_for_tracker()
        train(config, opt, params)
        return opt

    with simulation.interpreted() as launches:
        ours = run(compile=True)
    assert ours.compiled and launches, "no Triton kernel was launched"
    eager = run(compile=False)
    # Rounding at random may go either way at a tie, and a code then differs by 1 in 126.
    assert_matches(ours, eager, 0.01 if "state_bits" in extras else None)
    return ours, eager, launches
