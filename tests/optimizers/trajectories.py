"""Replays the recorded runs of the original implementations (see tests/data/README.md)."""

import json
from pathlib import Path

import torch

from tests.support import assert_near, scale_lr
from tests.table import Config

RECORD = json.loads((Path(__file__).parents[1] / "data" / "trajectories.json").read_text())


def _config(name, case):
    inner = case
    wrappers = ()
    if case["wraps"]:
        inner = case["wraps"]
        wrappers = ((case["optimizer"], case["kwargs"]),)
    # JSON has turned the tuples into lists.
    options = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in inner["kwargs"].items()
    }
    return Config(name, inner["optimizer"], options, wrappers)


CASES = [_config(name, case) for name, case in RECORD["cases"].items()]


def _tensors(flat_lists):
    return [
        None if values is None else torch.tensor(values, dtype=torch.float64).reshape(shape)
        for values, shape in zip(flat_lists, RECORD["shapes"], strict=True)
    ]


def initial_params(device="cpu"):
    return [torch.nn.Parameter(value.to(device)) for value in _tensors(RECORD["params"])]


def assert_follows_record(config, opt, params):
    after_step = RECORD["cases"][config.name]["after_step"]
    for number, (step, weights) in enumerate(zip(RECORD["steps"], after_step, strict=True)):
        scale_lr(opt, step["lr_factor"])
        config.step(opt, params, _tensors(step["grads"]), step["loss"])
        for index, (p, expected) in enumerate(zip(params, _tensors(weights), strict=True)):
            assert_near(p, expected, 1e-11, f"parameter {index} after step {number}")
