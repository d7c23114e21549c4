"""Bad options, parameters and gradients get an error that names the cause."""

import math

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.engine.models import mixed_params, refused
from tests.support import Pair, make_grads, make_params, run_steps, set_grads, sparse_grad
from tests.table import BY_NAME, over

NUMBERS = {
    "sgd": ["lr", "momentum", "dampening", "weight_decay"],
    "adamw": ["lr", "eps", "weight_decay", "max_grad_norm"],
    "adagrad": ["lr_decay", "initial_accumulator_value"],
    "lamb": ["clamp_value"],
    "sgdlars": ["lr", "trust_coef", "eps"],
    "delta-adagrad": ["lr", "lr_decay"],
    "rescale-adam": ["min_scale", "grad_clip"],
    "overlap-sgd": ["lr", "decay"],
    "adalite": ["Lambda", "beta_decay", "momentum_beta"],
}
BAD_OPTIONS = [
    ("lr", -0.1),
    ("lr", math.nan),
    ("lr", torch.ones(2)),
    ("lr", "0.1"),
    ("lr", None),
    ("weight_decay", -1),
    ("betas", (0.9, 1.0)),
    ("betas", (math.nan, 0.9)),
    ("betas", (0.9,)),
    ("betas", 0.9),
    ("precision", "double"),
]
bad_options = pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=repr)


@over(NUMBERS)
@pytest.mark.parametrize("value", [-1e-3, math.nan, torch.tensor(-1.0), torch.ones(2)], ids=str)
def test_bad_numbers_in_a_constructor(config, value):
    for name in NUMBERS[config.name]:
        with pytest.raises(ValueError, match=name):
            config.build(make_params(), **{name: value})


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ("adamw", "differentiable", True),
        ("adamw", "seed", -1),
        ("sgd", "nesterov", True),
        ("sparse-lamb", "idle_rows", "keep"),
    ],
)
def test_bad_options_in_a_constructor(config, name, value):
    with pytest.raises(ValueError, match=name):
        BY_NAME[config].build(make_params(), **{name: value})


@bad_options
def test_a_bad_group_is_not_added(name, value):
    opt = co.AdamW(make_params(), compile=False)
    with pytest.raises((ValueError, TypeError), match=name):
        opt.add_param_group({"params": make_params(), name: value})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS[:-1], ids=repr)
@pytest.mark.parametrize("at", [0, 1])
def test_a_group_spoilt_later_is_refused_until_it_is_repaired(device, name, value, at):
    pair = Pair(BY_NAME["adamw"], mixed_params(device), groups=BY_NAME["adamw"].groups)
    pair.run(range(at))
    group = pair.ours.param_groups[1]
    good, group[name] = group[name], value
    set_grads(pair.params, make_grads(pair.params, 0))
    for _ in range(2):
        with refused(pair.ours, (ValueError, TypeError), name):
            pair.ours.step()
    group[name] = good
    pair.run([1])


@over(["adamw", "adagrad"])
def test_an_integer_parameter_with_a_gradient(config):
    counts = nn.Parameter(torch.arange(3), requires_grad=False)
    opt = config.build([*make_params([(2,)]), counts])
    counts.grad = torch.ones_like(counts)
    with refused(opt, TypeError, r"parameter 1 of group 0.*int64"):
        opt.step()


def test_errors_use_the_names_of_named_parameters():
    with pytest.raises(TypeError, match=r"'phase' is complex"):
        co.Lamb([("phase", nn.Parameter(torch.ones(2, dtype=torch.complex64)))])


@over(["adamw", "lamb", "delta-adagrad", "rescale-adam", "agc-torch-adamw"])
@pytest.mark.parametrize("at", [0, 2])
def test_a_sparse_gradient_where_none_is_allowed(config, device, at):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, range(at))
    grads = make_grads(params, 0)
    grads[1] = sparse_grad(params[1], 0)
    with refused(opt, RuntimeError, "parameter 1 of group 0 has a sparse gradient"):
        config.step(opt, params, grads)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_parameter_that_is_not_dense():
    p = nn.Parameter(torch.eye(3).to_sparse_csr())
    p.grad = p.detach().clone()
    with pytest.raises((TypeError, RuntimeError), match=r"parameter 0.*sparse_csr"):
        co.SGD([p], compile=False).step()


def test_a_parameter_on_the_meta_device():
    p = nn.Parameter(torch.ones(3, device="meta"))
    p.grad = torch.ones_like(p)
    with pytest.raises(ValueError, match=r"parameter 0.*meta"):
        co.SGD([p], compile=False).step()


@over(["adamw"])
@pytest.mark.parametrize("index", [0, 1], ids=["small", "large"])
def test_a_resized_parameter_needs_new_state(config, device, index):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    params[index].data = params[index].data.repeat(2, 1)
    with refused(opt, ValueError, f"parameter {index} of group 0"):
        run_steps(config, opt, params, [1])
    del opt.state[params[index]]
    run_steps(config, opt, params, [1])
    assert opt.state[params[index]]["step"] == 1


def test_delta_adagrad_needs_one_loss():
    params = make_params()
    opt = co.DeltaAdaGrad(params, compile=False)
    set_grads(params, make_grads(params, 0))
    with refused(opt, ValueError, "needs the loss"):
        opt.step()
    with refused(opt, ValueError, "one element"):
        opt.step(loss=torch.ones(2))
    with refused(opt, TypeError, "loss=loss"):
        opt.step(torch.ones(()))


def test_too_many_tensors_or_groups_are_refused_as_they_are_given(monkeypatch):
    monkeypatch.setattr("compiled_optim.engine.arrangement.MOST_TENSORS", 4)
    monkeypatch.setattr("compiled_optim.engine.arrangement.MOST_GROUPS", 2)
    params = make_params([(2,)] * 5)
    with pytest.raises(ValueError, match="at most 4 tensors, not 5"):
        co.SGD(params, compile=False)
    with pytest.raises(ValueError, match="at most 2 groups, not 5"):
        co.SGD(({"params": [param]} for param in params), compile=False)
    opt = co.SGD(params[:3], compile=False)
    with pytest.raises(ValueError, match="at most 4 tensors, not 5"):
        opt.add_param_group({"params": params[3:]})
    assert len(opt.param_groups) == 1
