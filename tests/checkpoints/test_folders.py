"""torch.distributed.checkpoint within one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import compiled_optim as co
from tests.checkpoints.files import SAVED, STEPS_AFTER
from tests.checkpoints.folders import load, save
from tests.support import (
    assert_identical,
    assert_matches,
    make_grads,
    make_params,
    run_steps,
    scale_lr,
    snapshot,
)
from tests.table import MAIN, STATE_KINDS, over

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def start_alone(config, seed, **extras):
    params = make_params(seed=seed)
    opt = config.build(config.groups(params), **extras)
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return params, nn.ParameterList(params), opt


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@over([*STATE_KINDS, "sparse-adam"], exhaustive=MAIN)
def test_a_run_resumes_exactly(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    params, model, opt = start_alone(config, seed=0)
    run_steps(config, opt, params, range(3))
    save(model, opt, tmp_path, options)
    run_steps(config, opt, params, range(3, 6))

    params, model, resumed = start_alone(config, seed=1)
    load(model, resumed, tmp_path, options)
    run_steps(config, resumed, params, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(opt))


@over(MAIN)
def test_asking_a_new_optimizer_for_its_state_moves_no_weight(config):
    params, model, opt = start_alone(config, seed=0)
    get_state_dict(model, opt)
    assert_identical(params, make_params(seed=0))


@pytest.mark.parametrize("name", sorted({config.optimizer for config in MAIN}))
@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_an_optimizer_straight_from_its_constructor_gives_its_state(name, lr):
    model = nn.Linear(4, 4, bias=False)
    before = model.weight.detach().clone()
    opt = getattr(co, name)(model.parameters(), lr=lr, compile=False)
    _, saved = get_state_dict(model, opt)
    assert saved["param_groups"][0]["lr"] == 0.5
    assert saved["state"].keys() == {"weight"} or "SGD" in name
    assert_identical(model.weight.detach(), before)


@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@pytest.mark.parametrize("had_buffers", [True, False], ids=["with-buffers", "without"])
def test_an_average_resumes_with_or_without_that_of_buffers(flatten, had_buffers, tmp_path):
    def start(with_buffers):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        opt = co.AdamW(model.parameters(), ema_decay=0.5, compile=False)
        if with_buffers:
            opt.average_buffers(model)
        return model, opt

    def averaged(model, opt):
        with opt.ema_weights():
            return {key: value.clone() for key, value in model.state_dict().items()}

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, opt = start(had_buffers)
    for _ in range(3):
        model(torch.randn(4, 3)).square().sum().backward()
        opt.step()
    save(model, opt, tmp_path, options)
    load(*(resumed := start(True)), tmp_path, options)
    assert_identical(averaged(*resumed), averaged(model, opt))


@over(["adamw"])
def test_the_count_of_skipped_steps_resumes(config, tmp_path):
    params, model, opt = start_alone(config, seed=0, skip_nonfinite=True)
    config.step(opt, params, make_grads(params, 0))
    config.step(opt, params, [grad * torch.inf for grad in make_grads(params, 1)])
    save(model, opt, tmp_path)
    _, model, resumed = start_alone(config, seed=1, skip_nonfinite=True)
    load(model, resumed, tmp_path)
    assert resumed.skipped_steps == 1


@pytest.mark.slow
@over(MAIN)
def test_a_checkpoint_of_an_earlier_release_has_every_key_that_is_demanded(config, tmp_path):
    saved = torch.load(SAVED / f"{config.name}.pt", weights_only=True)
    dcp.save(saved["optimizer"], checkpoint_id=tmp_path)
    params = [nn.Parameter(weight) for weight in saved["weights"]]
    opt = config.build(config.groups(params))
    scale_lr(opt, 1)
    get_state_dict(nn.ParameterList(params), opt)
    live = opt.state_dict()
    # dcp puts a plain value, such as SparseAdam's step, under the text of its key.
    by_text = {str(key): entry for key, entry in live["state"].items()}
    dcp.load(live | {"state": by_text}, checkpoint_id=tmp_path)
    opt.load_state_dict(live)
    run_steps(config, opt, params, STEPS_AFTER)
    torch.testing.assert_close([p.data for p in params], saved["weights_later"], rtol=0, atol=1e-10)


def resume_torchs_run(config, path, options=None, planner=None, **extras):
    def start(build, seed):
        params = make_params([(5, 3), (2, 4), (4, 4)], seed=seed)
        opt = build(params)
        scale_lr(opt, 1)
        return params, nn.ParameterList(params), opt

    given = {key: value for key, value in config.options.items() if key != "ns_dtype"}

    def build_torch(params):
        return getattr(torch.optim, config.optimizer)(params, **given)

    params, model, opt = start(build_torch, seed=0)
    run_steps(config, opt, params, [1, 3])
    opt.zero_grad()
    save(model, opt, path, options)
    run_steps(config, opt, params, [2, 5])

    builds = (
        lambda params: getattr(co, config.optimizer)(params, **given, compile=False, **extras),
        lambda params: co.convert(build_torch(params), compile=False, **extras),
    )
    for build in builds:
        params, model, resumed = start(build, seed=1)
        load(model, resumed, path, options, planner)
        run_steps(config, resumed, params, [2, 5])
        # torch's Muon rounds to bf16.
        assert_matches(resumed, opt, 1e-2 if config.optimizer == "Muon" else None)


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@over([config for config in MAIN if config.in_torch] + ["muon"])
def test_a_checkpoint_of_torchs_optimizer_resumes(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    resume_torchs_run(config, tmp_path, options, max_grad_norm=1e6)


@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@over(["adamw"])
def test_asking_for_torchs_rounding_adds_no_key(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    resume_torchs_run(config, tmp_path, options, precision="native")


@over(["adamw"])
def test_with_keys_that_torch_lacks_it_takes_a_partial_load(config, tmp_path):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    resume_torchs_run(config, tmp_path, planner=planner, skip_nonfinite=True, seed=3)
