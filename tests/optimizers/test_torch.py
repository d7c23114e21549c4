"""Our classes stand in for those of torch.optim."""

import inspect

import pytest
import torch

import compiled_optim as co
from tests.optimizers.sizes import shrink_thresholds
from tests.support import (
    SHAPES,
    assert_identical,
    assert_matches,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    run_steps,
    snapshot,
    sparse_grad,
)
from tests.table import IN_TORCH, TABLE, over, over_modes

MAIN_IN_TORCH = [config for config in IN_TORCH if config.main]
NAMES = [config.optimizer for config in MAIN_IN_TORCH]


def assert_same_as_torch(opt, reference, compile):
    assert opt.compiled == compile
    assert_matches(opt, reference)
    state, torch_state = opt.state_dict()["state"], reference.state_dict()["state"]
    for index, entry in torch_state.items():
        assert state[index].keys() == entry.keys()


@both_modes
@over(IN_TORCH)
def test_weights_state_and_state_keys(config, device, compile):
    params, torch_params = make_params(device=device), make_params(device=device)
    opt = config.build(config.groups(params), compile)
    reference = config.build_torch(config.groups(torch_params))
    run_steps(config, opt, params, range(8))
    run_steps(config, reference, torch_params, range(8))
    assert_same_as_torch(opt, reference, compile)
    assert opt.state_dict()["state"].keys() == reference.state_dict()["state"].keys()


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_defaults(name):
    ours, theirs = getattr(co, name), getattr(torch.optim, name)
    arguments = inspect.signature(ours).parameters
    for position, expected in enumerate(inspect.signature(theirs).parameters.values()):
        if expected.kind is expected.POSITIONAL_OR_KEYWORD:
            assert list(arguments)[position] == expected.name
        assert arguments[expected.name].default == expected.default
    defaults = ours(make_params(), compile=False).defaults
    assert defaults.items() >= theirs(make_params()).defaults.items()


@over(MAIN_IN_TORCH)
def test_implementation_keywords_change_nothing(config, device):
    accepted = inspect.signature(getattr(co, config.optimizer)).parameters
    results = []
    for extras in (
        {},
        {key: True for key in ("foreach", "fused", "capturable") if key in accepted},
    ):
        params = make_params(device=device)
        opt = config.build(params, **extras)
        run_steps(config, opt, params, range(3))
        results.append(snapshot(opt))
    assert_identical(*results)


@over(MAIN_IN_TORCH)
def test_named_parameters(config, device):
    opts = []
    for build in (config.build, config.build_torch):
        params = make_params(device=device)
        opts.append(build([(f"layer{index}.weight", p) for index, p in enumerate(params)]))
        run_steps(config, opts[-1], params, range(3))
    assert_same_as_torch(*opts, compile=False)
    names, torch_names = (opt.state_dict()["param_groups"][0]["param_names"] for opt in opts)
    assert names == torch_names


@pytest.mark.parametrize(
    "dtype, compile",
    [
        pytest.param(torch.complex64, False, id="complex64-eager"),
        pytest.param(torch.complex128, False, id="complex128-eager"),
        pytest.param(torch.complex128, True, id="complex128-compiled", marks=pytest.mark.slow),
    ],
)
@over(config for config in TABLE if config.takes_complex)
def test_complex_parameters_beside_real_ones(config, device, dtype, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)

    def tensors(seed):
        shapes = [*SHAPES, (50, 41)]
        parts = [make_params(shapes, dtype.to_real(), device, 2 * seed + part) for part in (0, 1)]
        values = [torch.complex(real, imaginary) for real, imaginary in zip(*parts, strict=True)]
        return [value.detach() for value in (*values, values[0].T, parts[0][0])]

    params, torch_params = clone_params(tensors(0)), clone_params(tensors(0))
    opt = config.build(params, compile)
    reference = config.build_torch(torch_params)
    for seed in range(1, 4):
        config.step(opt, params, tensors(seed))
        config.step(reference, torch_params, tensors(seed))
    assert_same_as_torch(opt, reference, compile)
    for p, q in zip(params, torch_params, strict=True):
        for key, value in reference.state.get(q, {}).items():
            assert (
                key in ("step", "mu_product", "eta", "mu") or opt.state[p][key].dtype == value.dtype
            )


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@over_modes(
    ["sgd-plain", "sgd", "sgd-nesterov-maximize", "adagrad", "adagrad-decay-maximize"],
    compiled=["sgd", "adagrad"],
)
def test_sparse_gradients_beside_dense_ones(config, device, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    shapes = [(9, 4), (300, 8), (11,), (5, 3)]
    params, torch_params = make_params(shapes, device=device), make_params(shapes, device=device)
    # torch cannot add weight decay to a sparse gradient.
    opt = config.build(params, compile, weight_decay=0)
    reference = config.build_torch(torch_params, weight_decay=0, foreach=False)
    for step in range(4):
        grads = [sparse_grad(p, step, coalesce=step % 2 == 0) for p in params[:-1]]
        grads += make_grads(params[-1:], step)
        config.step(opt, params, grads)
        config.step(reference, torch_params, grads)
        assert params[0].grad.is_sparse
    assert_same_as_torch(opt, reference, compile)


@over(["sgd"])
def test_momentum_switched_on_and_off_in_mid_run(config, device):
    params, torch_params = make_params(device=device), make_params(device=device)
    opt = config.build(params, momentum=0)
    reference = config.build_torch(torch_params, momentum=0)
    for step, momentum in enumerate([0, 0, 0.9, 0.8, 0, 0.5]):
        opt.param_groups[0]["momentum"] = reference.param_groups[0]["momentum"] = momentum
        run_steps(config, opt, params, [step])
        run_steps(config, reference, torch_params, [step])
        assert_matches(opt, reference)


@over([config for config in TABLE if config.main and hasattr(torch.optim, config.optimizer)])
def test_ours_is_an_instance_of_the_class_that_it_replaces(config):
    theirs = getattr(torch.optim, config.optimizer)
    assert issubclass(getattr(co, config.optimizer), theirs)
    assert isinstance(co.convert(theirs(make_params([(2, 2)])), compile=False), theirs)
