"""NumPy's numbers and arrays serve wherever Python's do."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.support import assert_identical, make_params, params_of, run_steps, snapshot
from tests.table import MAIN, STATE_KINDS, over


def options_as_numpy(options, names=None):
    """Numbers and flags as NumPy's scalars, and tuples as arrays."""
    return {
        name: np.array(value)[()]
        if isinstance(value, int | float | tuple) and (names is None or name in names)
        else value
        for name, value in options.items()
    }


def with_numpy(config):
    options, second_group = options_as_numpy(config.options), options_as_numpy(config.second_group)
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


@over(STATE_KINDS, exhaustive=MAIN)
def test_put_into_a_live_group(config):
    opt = config.build(config.groups(make_params()))
    for group in opt.param_groups:
        group.update(options_as_numpy(group, ("lr", "betas", "etas", "momentum", "weight_decay")))
    assert_trains_as_with_floats(config, opt)


@over(config for config in MAIN if config.in_torch)
def test_converted_and_saved_as_plain_numbers(config):
    other = with_numpy(config)
    opt = co.convert(other.build_torch(other.groups(make_params())), compile=False)
    assert through_file(opt.state_dict())["param_groups"][0]["lr"] == config.options["lr"]
    assert_trains_as_with_floats(config, opt)


@over(["radam"])
def test_an_array_changed_in_place_is_followed_and_checked(config):
    params = make_params()
    opt = config.build(params, weight_decay=0)
    betas = np.array([0.9, 0.999])
    opt.param_groups[0]["betas"] = betas
    run_steps(config, opt, params, [1])
    betas[0] = 0
    run_steps(config, opt, params, [3])
    torch.testing.assert_close(opt.state[params[0]]["exp_avg"], params[0].grad)
    betas[1] = 1
    with pytest.raises(ValueError, match=r"betas\[1\]"):
        opt.step()


def value_as_numpy(value, number):
    if isinstance(value, tuple) and None not in value:
        return np.array(value)
    return number(value) if isinstance(value, bool | int | float) else value


@over(["adamw", "adafactor", "kron", "prodigy"], exhaustive=MAIN)
@pytest.mark.parametrize("number", [np.array, lambda x: np.array(x)[()]], ids=["array", "scalar"])
@pytest.mark.parametrize("transform_numbers", ["constructor", "groups"])
def test_numpy_in_place_of_every_number(config, number, transform_numbers):
    params, others = make_params(), make_params()
    reference = config.build(config.groups(others))
    options = {key: value_as_numpy(value, number) for key, value in config.options.items()}
    opt = config.build(
        config.groups(params), **(options if transform_numbers == "constructor" else {})
    )
    for group in opt.param_groups if transform_numbers == "groups" else ():
        keys = group.keys() & opt.defaults.keys()
        group.update({key: value_as_numpy(group[key], number) for key in keys})
    run_steps(config, opt, params, range(2))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    run_steps(config, opt, params, range(2, 4))
    run_steps(config, reference, others, range(4))
    assert_identical(snapshot(opt), snapshot(reference))


def test_numpy_for_a_rule_of_ones_own():
    def rule(x):
        first, second = x.hyper("betas")
        sign = -1 if x.option("descend") else 1
        return x.weight + sign * x.hyper("lr") * (first + second) * x.grad

    p = torch.zeros(2)
    p.grad = torch.ones(2)
    numbers = dict(lr=np.array(2.0), betas=np.array([0.5, 0.25]), descend=np.bool_(True))
    opt = co.RuleOptimizer([p], rule, numbers, compile=False)
    opt.step()
    numbers["lr"][...], numbers["betas"][1] = 4, 0.5
    opt.step()
    assert p.tolist() == [-5.5] * 2


@pytest.mark.xdist_group("Adam")
@pytest.mark.parametrize("name", ["lr", "betas", "max_grad_norm"])
def test_an_array_that_changes_in_place_is_followed(name, tracked):
    runs = []
    for in_place in (True, False):
        params = make_params(dtype=torch.float32)
        limit = {"max_grad_norm": 1.0} if name == "max_grad_norm" else {}
        opt = co.AdamW(params, compile=tracked, **limit)
        runs.append(opt)
        holder = vars(opt) if limit else opt.param_groups[0]
        array = np.array(holder[name])
        for step in range(5):
            array *= 0.5
            holder[name] = array if in_place else array.tolist()
            for p in params:
                p.grad = torch.full_like(p, step + 1)
            opt.step()
    assert_identical(*map(snapshot, runs))
