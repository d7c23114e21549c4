"""NumPy's numbers and arrays serve wherever Python's do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.support import assert_identical, make_params, params_of, run_steps, snapshot
from tests.table import MAIN, over


def as_numpy(options, names=None):
    """Numbers and flags as NumPy's scalars, and tuples as arrays."""
    return {
        name: np.array(value)[()]
        if isinstance(value, int | float | tuple) and (names is None or name in names)
        else value
        for name, value in options.items()
    }


def with_numpy(config):
    options, second_group = as_numpy(config.options), as_numpy(config.second_group)
    return replace(config, options=options, second_group=second_group)


def assert_trains_as_with_floats(config, opt):
    usual = config.build(config.groups(make_params()))
    for each in (opt, usual):
        run_steps(config, each, params_of(each), range(3))
    assert_identical(snapshot(opt), snapshot(usual))


@over(MAIN)
def test_given_to_the_constructor(config):
    other = with_numpy(config)
    assert_trains_as_with_floats(config, other.build(other.groups(make_params())))


@over(MAIN)
def test_put_into_a_live_group(config):
    opt = config.build(config.groups(make_params()))
    for group in opt.param_groups:
        group.update(as_numpy(group, ("lr", "betas", "etas", "momentum", "weight_decay")))
    assert_trains_as_with_floats(config, opt)


@over(config for config in MAIN if config.in_torch)
def test_converted_and_saved_as_plain_numbers(config):
    other = with_numpy(config)
    opt = co.convert(other.build_torch(other.groups(make_params())), compile=False)
    assert through_file(opt.state_dict())["param_groups"][0]["lr"] == config.options["lr"]
    assert_trains_as_with_floats(config, opt)


@over(["radam"])
def test_an_array_changed_in_place_is_followed_and_checked(config):
    opt, betas = config.build(params := make_params(), weight_decay=0), np.array([0.9, 0.999])
    opt.param_groups[0]["betas"] = betas
    run_steps(config, opt, params, [1])
    betas[0] = 0
    run_steps(config, opt, params, [3])
    torch.testing.assert_close(opt.state[params[0]]["exp_avg"], params[0].grad)
    betas[1] = 1
    with pytest.raises(ValueError, match=r"betas\[1\]"):
        opt.step()
