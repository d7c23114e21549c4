"""torch.distributed.checkpoint, within one process and from two ranks to one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.checkpoints.files import SAVED, STEPS_AFTER
from tests.distributed.common import assert_all_near, each, gather, make_model, shard_model, train
from tests.distributed.ranks import one_worker
from tests.support import (
    assert_identical,
    assert_matches,
    make_grads,
    make_params,
    run_steps,
    scale_lr,
    snapshot,
)
from tests.table import MAIN

pytestmark = [one_worker, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
WRAPPERS = {"FSDP": shard_model, "DDP": DistributedDataParallel, None: lambda model: model}
every_optimizer = each([config.name for config in MAIN])


def save(model, opt, path, options=None):
    weights, state = get_state_dict(model, opt, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load(model, opt, path, options=None, planner=None):
    weights, state = get_state_dict(model, opt, options=options)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=path, planner=planner)
    set_state_dict(
        model,
        opt,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )


def start(config, wrapper, dtype=torch.float64, wide=False, **extras):
    model = WRAPPERS[wrapper](make_model(dtype, wide))
    opt = config.build(config.groups(list(model.parameters())), **extras)
    # As a scheduler does. A checkpoint restores only the keys that the live groups have.
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return model, opt


def save_and_go_on(config, wrapper, path, **options):
    model, opt = start(config, wrapper, **options)
    train(config, model, opt, range(2), split=True)
    save(model, opt, path)
    saved = gather(opt)
    train(config, model, opt, range(2, 4), split=True)
    return saved, gather(opt)


def load_and_go_on(config, wrapper, path, **options):
    model, opt = start(config, wrapper, **options)
    load(model, opt, path)
    loaded = gather(opt)
    train(config, model, opt, range(2, 4), split=wrapper is not None)
    return loaded, gather(opt)


@each(["prodigy-growing", "schedule-free"])
def test_numbers_that_groups_hold_resume_under_fsdp(ranks, config, tmp_path):
    uninterrupted = ranks.run(save_and_go_on, config, "FSDP", tmp_path)
    assert_identical(ranks.run(load_and_go_on, config, "FSDP", tmp_path), uninterrupted)


@each(["adamw", "lamb", "sgdlars", "delta-adagrad", "rescale-adam", "muon", "asgd"])
def test_saved_under_fsdp_and_resumed_on_one_rank(ranks, config, tmp_path):
    wide = config.name == "lamb"
    (saved, final), _ = ranks.run(save_and_go_on, config, "FSDP", tmp_path, wide=wide)
    loaded, resumed = load_and_go_on(config, None, tmp_path, wide=wide)
    assert_identical(loaded, saved)
    assert_all_near(resumed, final, 1e-8)


@pytest.mark.parametrize("wrapper", ["FSDP", "DDP"])
@pytest.mark.parametrize("precision", ["stochastic", "master"])
@each(["lamb"])
def test_resumed_on_two_ranks_to_the_last_bit(ranks, config, wrapper, precision, tmp_path):
    options = dict(dtype=torch.bfloat16, precision=precision)
    uninterrupted = ranks.run(save_and_go_on, config, wrapper, tmp_path, **options)
    assert_identical(ranks.run(load_and_go_on, config, wrapper, tmp_path, **options), uninterrupted)


def through_a_full_state_dict(config):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model, opt = start(config, "FSDP")
    train(config, model, opt, range(2), split=True)
    weights, state = get_state_dict(model, opt, options=options)
    other, resumed = start(config, "FSDP")
    # Not set_state_dict, which leaves out the model on ranks whose dict is empty, and hangs.
    set_model_state_dict(other, weights, options=options)
    set_optimizer_state_dict(other, resumed, state, options=options)
    train(config, other, resumed, range(2, 4), split=True)
    model, opt = start(config, "FSDP")
    train(config, model, opt, range(4), split=True)
    return gather(resumed), gather(opt)


@each(["lamb"])
def test_a_full_state_dict_from_rank_0_is_sharded_again(ranks, config):
    for resumed, uninterrupted in ranks.run(through_a_full_state_dict, config):
        assert_identical(resumed, uninterrupted)


def start_alone(config, seed, **extras):
    params = make_params(seed=seed)
    opt = config.build(config.groups(params), **extras)
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return params, nn.ParameterList(params), opt


@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@every_optimizer
def test_every_optimizer_resumes_in_one_process(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    params, model, opt = start_alone(config, seed=0)
    run_steps(config, opt, params, range(3))
    save(model, opt, tmp_path, options)
    run_steps(config, opt, params, range(3, 6))

    params, model, resumed = start_alone(config, seed=1)
    load(model, resumed, tmp_path, options)
    run_steps(config, resumed, params, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(opt))


@every_optimizer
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

    options, (model, opt) = (
        StateDictOptions(flatten_optimizer_state_dict=flatten),
        start(had_buffers),
    )
    for _ in range(3):
        model(torch.randn(4, 3)).square().sum().backward()
        opt.step()
    save(model, opt, tmp_path, options)
    load(*(resumed := start(True)), tmp_path, options)
    assert_identical(averaged(*resumed), averaged(model, opt))


@each(["adamw"])
def test_the_count_of_skipped_steps_resumes(config, tmp_path):
    params, model, opt = start_alone(config, seed=0, skip_nonfinite=True)
    config.step(opt, params, make_grads(params, 0))
    config.step(opt, params, [grad * torch.inf for grad in make_grads(params, 1)])
    save(model, opt, tmp_path)
    _, model, resumed = start_alone(config, seed=1, skip_nonfinite=True)
    load(model, resumed, tmp_path)
    assert resumed.skipped_steps == 1


@every_optimizer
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


@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@each([c.name for c in MAIN if c.in_torch or c.optimizer == "Muon"])
def test_a_checkpoint_of_torchs_optimizer_resumes(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    resume_torchs_run(config, tmp_path, options, max_grad_norm=1e6)


@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])
@each(["adamw"])
def test_asking_for_torchs_rounding_adds_no_key(config, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    resume_torchs_run(config, tmp_path, options, precision="native")


@each(["adamw"])
def test_with_keys_that_torch_lacks_it_takes_a_partial_load(config, tmp_path):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    resume_torchs_run(config, tmp_path, planner=planner, skip_nonfinite=True, seed=3)
