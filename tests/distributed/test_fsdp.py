"""FSDP's gathered copies, and the flat shards of FullyShardedDataParallel (FSDP1)."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import compiled_optim as co
from tests.distributed.common import flatten, loss_on, make_model, shard_model, train
from tests.distributed.ranks import ON_RANKS
from tests.support import scale_lr
from tests.table import BY_NAME, MAIN

pytestmark = ON_RANKS
ADAMW = BY_NAME["adamw"]


def with_layer_left_out(model):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=True, ignored_modules=[model[4]]
    )


WRAPPERS = {
    "FSDP2": shard_model,
    "FSDP1": flatten,
    "FSDP1-flat-parameters": lambda model: flatten(model, use_orig_params=False),
    "FSDP1-grad-op": lambda m: flatten(m, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "FSDP1-no-shard": lambda m: flatten(m, sharding_strategy=ShardingStrategy.NO_SHARD),
    "FSDP1-ignoring": with_layer_left_out,
    None: lambda model: model,
}
FLATTENING = [name for name in WRAPPERS if name and name.startswith("FSDP1")]


@contextlib.contextmanager
def in_eval_mode(opt):
    opt.eval()
    yield
    opt.train()


def losses_around_an_evaluation(name, wrapper):
    config = BY_NAME[name]
    model = WRAPPERS[wrapper](make_model())
    opt = config.build(list(model.parameters()), ema_decay=0.9)
    train(config, model, opt, range(3))
    with torch.no_grad():
        losses = [loss_on(model, 5, split=False)]
        with opt.ema_weights() if name == "adamw" else in_eval_mode(opt):
            losses.append(loss_on(model, 5, split=False))
    train(config, model, opt, [3])
    with torch.no_grad():
        return [*losses, loss_on(model, 5, split=False)]


@pytest.mark.parametrize("wrapper", ["FSDP2", *FLATTENING[:3]])
@pytest.mark.parametrize("name", ["adamw", "schedule-free"])
def test_the_average_is_evaluated_and_training_goes_on_without_it(ranks, name, wrapper):
    for losses in ranks.run(losses_around_an_evaluation, name, wrapper):
        torch.testing.assert_close(losses, losses_around_an_evaluation(name, None))


def guarded_run(wrapper, scaled):
    config = BY_NAME["sgd"]
    model = WRAPPERS[wrapper](make_model())
    guards = dict(fused=True) if scaled else dict(skip_nonfinite=True)
    opt = config.build(list(model.parameters()), max_grad_norm=0.1, **guards)
    scaler = torch.amp.GradScaler("cpu", 16.0, enabled=scaled)
    norms = []
    for step in range(3):
        opt.zero_grad()
        scaler.scale(loss_on(model, step, split=False)).backward()
        is_whole = wrapper in (None, "FSDP1-no-shard")
        if step == 1 and (is_whole or dist.get_rank() == 1):
            next(p.grad for p in model.parameters() if p.grad is not None).view(-1)[0] = torch.inf
        scaler.step(opt)
        scaler.update(16.0)
        norms += [opt.grad_norm] * (step != 1)
    with torch.no_grad():
        return norms, opt.skipped_steps, loss_on(model, 5, split=False)


@pytest.mark.parametrize("scaled", [False, True], ids=["skipping", "scaler"])
@pytest.mark.parametrize("wrapper", FLATTENING)
def test_fsdp1_clips_and_skips_by_the_gradients_of_all_ranks(ranks, wrapper, scaled):
    expected = guarded_run(None, scaled)
    assert expected[1] == 1
    for result in ranks.run(guarded_run, wrapper, scaled):
        torch.testing.assert_close(result, expected)


def loss_or_refusal(config, wrapper, wraps_late=False, wide=False, **extras):
    model = make_model(wide=wide)
    try:
        wrapped = model if wraps_late else WRAPPERS[wrapper](model)
        opt = config.build(list(wrapped.parameters()), **extras)
        wrapped = WRAPPERS[wrapper](model) if wraps_late else wrapped
        train(config, wrapped, opt, range(2))
    except ValueError as error:
        return str(error)
    with torch.no_grad():
        return loss_on(wrapped, 5, split=False)


# Under FSDP1 the table would give Muon only vectors.
@pytest.mark.parametrize(
    "name", [c.name for c in MAIN if not c.in_backward and "Muon" not in c.optimizer]
)
def test_under_fsdp1_a_rule_is_right_or_refused(ranks, name):
    config = BY_NAME[name]
    for result in ranks.run(loss_or_refusal, config, "FSDP1"):
        if isinstance(result, str):
            assert "FSDP1" in result and (name == "adafactor" or not config.in_torch)
        else:
            torch.testing.assert_close(result, loss_or_refusal(config, None))


@pytest.mark.parametrize("bits", [16, 8])
def test_fsdp1_takes_narrow_state(ranks, bits):
    options = dict(wide=True, lr=1e-6)
    for loss in ranks.run(loss_or_refusal, ADAMW, "FSDP1", state_bits=bits, **options):
        torch.testing.assert_close(loss, loss_or_refusal(ADAMW, None, **options), rtol=0.02, atol=0)


def averaged_loss_around_a_checkpoint():
    losses = []
    saved = {}
    options = dsd.StateDictOptions(full_state_dict=True)
    for resumes in (False, True):
        model = make_model()
        model.insert(1, torch.nn.BatchNorm1d(7, dtype=torch.float64))
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        opt = co.create("adamw", model, lr=0.1, ema_decay=0.7, compile=False)
        scale_lr(opt, 1)
        if resumes:
            dsd.set_state_dict(model, opt, **saved, options=options)
        else:
            train(ADAMW, model, opt, range(3))
            weights, state = copy.deepcopy(dsd.get_state_dict(model, opt, options=options))
            saved = dict(model_state_dict=weights, optim_state_dict=state)
        train(ADAMW, model, opt, [3])
        with torch.no_grad(), opt.ema_weights():
            losses.append(loss_on(model.eval(), 5, split=False))
    return losses


def test_the_average_resumes_under_fsdp1(ranks):
    for uninterrupted, resumed in ranks.run(averaged_loss_around_a_checkpoint):
        torch.testing.assert_close(resumed, uninterrupted)


@pytest.mark.parametrize("wraps_late", [False, True])
@pytest.mark.parametrize(
    ("name", "extras", "named"),
    [
        ("adamw", dict(track_norms=True), "AdamW with track_norms=True"),
        ("adamw-cautious", {}, "AdamW with caution=True"),
        ("lars-adamw", {}, "LARS"),
        ("lars-torch-sgd", {}, "LARS"),
        ("muon", {}, "Muon"),
    ],
)
def test_fsdp1_refuses_sums_whenever_it_wraps_the_model(ranks, name, extras, named, wraps_late):
    if name == "muon" and not wraps_late:
        messages = ranks.run(create_muon)
    else:
        messages = ranks.run(loss_or_refusal, BY_NAME[name], "FSDP1", wraps_late, **extras)
    for message in messages:
        assert message.startswith(named) and "fully_shard" in message


def decays_by_name(wrapper):
    opt = co.create("adamw", WRAPPERS[wrapper](make_model()), weight_decay=0.5, compile=False)
    return [(len(group["params"]), group["weight_decay"]) for group in opt.param_groups]


def create_on_joined_tensors():
    with pytest.raises(ValueError, match="use_orig_params=True"):
        decays_by_name("FSDP1-flat-parameters")
    co.create("sgd", WRAPPERS["FSDP1-flat-parameters"](make_model()), compile=False)


def test_under_fsdp1_create_still_decays_the_matrices(ranks):
    assert ranks.run(decays_by_name, "FSDP1") == [[(3, 0.5), (3, 0.0)]] * 2
    ranks.run(create_on_joined_tensors)


def create_muon():
    with pytest.raises(ValueError) as caught:
        co.create("muon", flatten(make_model()), compile=False)
    return str(caught.value)
