"""Groups and parameters that torch.optim accepts, though few scripts have them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.engine.models import make_model, train
from tests.support import Pair, assert_identical, assert_matches, make_params, run_steps, snapshot
from tests.table import MAIN, STATE_KINDS, over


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


def without_kron(configs):
    """Its noise follows a tensor's place among the parameters."""
    return [config for config in configs if config.name != "kron"]


@over(without_kron(STATE_KINDS), exhaustive=without_kron(MAIN))
def test_frozen_parameters_that_could_never_be_trained(config):
    def build(params):
        quantised = (torch.ones(2, 2, dtype=dtype) for dtype in (torch.int8, torch.float8_e4m3fn))
        others = (torch.ones(2, 2, device="meta"), TwoTensor(torch.ones(2, 2), torch.ones(2, 2)))
        return config.build([*(nn.Parameter(x, False) for x in (*quantised, *others)), *params])

    params, others = make_params(), make_params()
    opt = build(params)
    reference = config.build(others)
    run_steps(config, opt, params, range(2))
    saved, opt = through_file(opt.state_dict()), None
    opt = build(params)
    opt.load_state_dict(saved)
    run_steps(config, opt, params, range(2, 4))
    run_steps(config, reference, others, range(4))
    assert_identical(params, others)


@over(["adagrad"])
@pytest.mark.parametrize("way", ["load", "convert"])
def test_torchs_adagrad_has_state_even_for_an_integer_parameter(config, way):
    def start(build):
        params = make_params()
        return params, build([*params, nn.Parameter(torch.arange(3), requires_grad=False)])

    params, theirs = start(config.build_torch)
    others, ours = start(config.build if way == "load" else config.build_torch)
    if way == "load":
        ours.load_state_dict(through_file(theirs.state_dict()))
    else:
        co.convert(ours, compile=False)
    run_steps(config, theirs, params, range(2))
    run_steps(config, ours, others, range(2))
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("at", [0, 2])
def test_weight_norm_applied_after_the_optimizer_was_built(device, normalise, at):
    runs = []
    for build in (lambda params: co.AdamW(params, compile=False), torch.optim.AdamW):
        model = make_model(device)
        opt = build(model.parameters())
        runs.append(opt)
        train(model, opt, range(at))
        old = set(model.parameters())
        # A new parameter lies in the memory of the old one, which gets no gradient any more.
        normalise(model[0])
        normalise(model[2])
        opt.add_param_group({"params": [p for p in model.parameters() if p not in old]})
        train(model, opt, range(at, at + 2))
    assert_matches(*runs)


@over(STATE_KINDS, exhaustive=MAIN)
def test_an_optimizer_whose_groups_have_all_been_removed(config):
    params = make_params()
    opt = config.build(params, **({"skip_nonfinite": True} if config.takes_extras else {}))
    run_steps(config, opt, params, [1])
    opt.param_groups.clear()
    opt.state.clear()
    assert opt.state_dict() == {"state": {}, "param_groups": []}
    opt.load_state_dict(opt.state_dict())
    before = [p.detach().clone() for p in params]
    run_steps(config, opt, params, [1])
    assert_identical([p.detach() for p in params], before)


@over(["adalite", "delta-adagrad"])
@pytest.mark.parametrize(
    "change", [list.reverse, lambda groups: groups.pop(0)], ids=["swap", "pop"]
)
@pytest.mark.parametrize("saved", [False, True])
def test_numbers_of_the_whole_optimizer_outlive_its_first_group(config, change, saved):
    runs = []
    for is_changed in (False, True):
        first, second = make_params([(3, 2), (4, 4)])
        opt = config.build(config.groups([first, second]))
        run_steps(config, opt, [first, second], [1, 3])
        first.grad = None
        if is_changed:
            change(opt.param_groups)
            del opt.state[first]
        if saved:
            opt.load_state_dict(through_file(opt.state_dict()))
        run_steps(config, opt, [second], [2, 5])
        runs.append(second)
    assert_identical(*runs)


def test_a_removed_group_does_not_pass_on_that_it_had_momentum():
    runs = []
    for build in (
        lambda *args, **options: co.SGD(*args, **options, compile=False),
        torch.optim.SGD,
    ):
        a, b = make_params([(2,), (2,)])
        groups = [{"params": [a]}, {"params": [b], "momentum": 0}]
        opt = build(groups, lr=1.0, momentum=0.9, dampening=0.5)
        runs.append(opt)
        a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
        opt.step()
        del opt.param_groups[0], opt.state[a]
        opt.step()
        opt.param_groups[0]["momentum"] = 0.9
        opt.step()
    assert_matches(*runs)
