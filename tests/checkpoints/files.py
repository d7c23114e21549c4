"""Checkpoints as they are after a trip through a file, and the ones kept from the first release."""

import io
from pathlib import Path

import torch

from tests.support import make_params, params_of, run_steps

SAVED = Path(__file__).parents[1] / "data" / "checkpoints"
FORMAT_1 = SAVED.with_name("format-1")
# At 8 bits that release coded the first three by slices, by rows and by slices. It kept the fourth
# in 16 bits, and the last two were too small to be narrowed.
FORMAT_1_SHAPES = [(33, 130), (2, 33, 64), (15, 32, 3, 3), (512, 8), (8, 64), (7,)]
SAVED_SHAPES = [(3, 2), (4,), (2, 1, 2, 2)]
# AdamW's other kinds of state, on a matrix that is just large enough to be narrowed.
SAVED_EXTRAS = {"16-bits": dict(state_bits=16), "8-bits": dict(state_bits=8, ema_decay=0.5)}
EXTRAS_SHAPES = [(64, 64), (4,)]
STEPS_BEFORE = range(3)
STEPS_AFTER = range(3, 5)


def to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def through_file(value, map_location=None):
    """What `torch.load` gives back after `torch.save`."""
    return torch.load(io.BytesIO(to_bytes(value)), map_location, weights_only=True)


def record(config, shapes=SAVED_SHAPES, **extras):
    """A checkpoint with its weights, and the weights that the run then went on to reach."""
    params = make_params(shapes)
    opt = config.build(config.groups(params), **extras)
    run_steps(config, opt, params, STEPS_BEFORE)
    saved = through_file({"weights": [p.data for p in params], "optimizer": opt.state_dict()})
    run_steps(config, opt, params, STEPS_AFTER)
    return {**saved, "weights_later": [p.data for p in params]}


def format_1_values(entry):
    """An entry's moments and count, by the formula in the manual of that release."""
    values = {key: entry[key].float() for key in ("step", "exp_avg", "exp_avg_sq") if key in entry}
    for name in ("exp_avg", "exp_avg_sq"):
        codes = entry.get(f"{name}_codes")
        if codes is not None:
            values[name] = entry[f"{name}_scale"] * codes.sign() * (codes / 126) ** 4
    return values


def widened(opt):
    """Each parameter's state in 32 bits."""
    groups = [{"params": group["params"]} for group in opt.param_groups]
    wide = type(opt)(groups, compile=False, state_bits=32)
    wide.load_state_dict(opt.state_dict())
    return [wide.state[p] for p in params_of(opt)]
