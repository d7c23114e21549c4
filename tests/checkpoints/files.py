"""Checkpoints as they are after a trip through a file, and the ones kept from the first release."""

import io
from pathlib import Path

import torch

from tests.support import make_params, run_steps

SAVED = Path(__file__).parents[1] / "data" / "checkpoints"
SAVED_SHAPES = [(3, 2), (4,), (2, 1, 2, 2)]
# AdamW's other kinds of state, on a matrix that is just large enough to be narrowed.
SAVED_EXTRAS = {"16-bits": dict(state_bits=16), "8-bits": dict(state_bits=8, ema_decay=0.5)}
EXTRAS_SHAPES = [(64, 64), (4,)]
STEPS_BEFORE, STEPS_AFTER = range(3), range(3, 5)


def to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def through_file(value, map_location=None):
    return torch.load(io.BytesIO(to_bytes(value)), map_location, weights_only=True)


def record(config, shapes=SAVED_SHAPES, **extras):
    """A checkpoint with its weights, and the weights that the run then went on to reach."""
    params = make_params(shapes)
    opt = config.build(config.groups(params), **extras)
    run_steps(config, opt, params, STEPS_BEFORE)
    saved = through_file({"weights": [p.data for p in params], "optimizer": opt.state_dict()})
    run_steps(config, opt, params, STEPS_AFTER)
    return {**saved, "weights_later": [p.data for p in params]}
