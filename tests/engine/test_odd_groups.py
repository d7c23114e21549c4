"""Groups and parameters that torch.optim accepts, though few scripts have them."""

import copy

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.engine.models import make_model, train
from tests.support import Pair, assert_identical, assert_matches, make_params, run_steps, snapshot
from tests.table import over


@over(["adamw", "sgdlars", "delta-adagrad", "lars-torch-sgd"])
def test_empty_groups(config, device):
    def groups(params):
        return [{"params": []}, {"params": params}, {"params": []}]

    pair = Pair(config, make_params(device=device), groups=groups)
    pair.run(range(2))
    pair.ours.load_state_dict(copy.deepcopy(pair.ours.state_dict()))
    pair.run(range(2, 4))


@over(["adamw", "sgdlars", "delta-adagrad", "adalite"])
def test_every_parameter_frozen_at_first(config, device):
    params = [p.requires_grad_(False) for p in make_params(device=device)]
    pair = Pair(config, params)
    pair.step([None] * len(params))
    assert type(pair.ours).__name__.removesuffix("LARS") in pair.ours.explain()
    for p in params:
        p.requires_grad_()
    pair.run(range(1, 3))


@over(["adamw"])
def test_plain_tensors_with_gradients_set_by_hand(config, device):
    Pair(config, [p.detach() for p in make_params(device=device)]).run(range(3))


@over(["sgd"])
def test_groups_reordered_and_removed(config, device):
    pair = Pair(config, make_params(device=device), groups=config.groups)
    pair.run([1])
    for change in (list.reverse, list.pop):
        for opt in (pair.ours, pair.oracle):
            change(opt.param_groups)
        pair.run([3])


def test_lazy_layers_and_one_that_never_runs(device):
    used, unused = nn.LazyLinear(4, device=device), nn.LazyLinear(4, device=device)
    opt = co.SGD([*used.parameters(), *unused.parameters()], lr=1.0, compile=False)
    used(torch.ones(3, device=device)).sum().backward()
    expected = used.weight.detach() - 1
    opt.step()
    assert_identical(used.weight.data, expected)


@over(["adamw"])
def test_a_foreign_entry_in_the_state_is_kept(config, device):
    params, others = make_params(device=device), make_params(device=device)
    opt, reference = config.build(params), config.build(others)
    opt.state["epoch"] = 3
    run_steps(config, opt, params, range(3))
    run_steps(config, reference, others, range(3))
    assert_identical(snapshot(opt), snapshot(reference))
    assert opt.state["epoch"] == 3


@pytest.fixture
def swapping_conversions():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def test_conversions_that_swap_tensors(device, swapping_conversions):
    runs = []
    for build in (lambda params: co.AdamW(params, compile=False), torch.optim.AdamW):
        model = make_model(device)
        runs.append(build(model.parameters()))
        train(model, runs[-1], range(2))
        model.load_state_dict(make_model(device).state_dict())
        train(model.to(device), runs[-1], range(2, 4))
    assert_matches(*runs)
