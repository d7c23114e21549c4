"""Inside `ema_weights()` the model is the average, and afterwards nothing of that is left."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.graphs.simulation import Rehearsal
from tests.support import assert_identical, make_params, run_steps
from tests.table import BY_NAME

ADAMW = BY_NAME["adamw"]
OPTIONS = dict(lr=0.1, ema_decay=0.7, compile=False)


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model.register_buffer("repeated", torch.ones(1).expand(3))
    return model


def named(model, **options):
    opt = co.AdamW(model.parameters(), **OPTIONS | options)
    opt.average_buffers(model)
    return opt


def in_backward(model):
    opt = named(model)
    co.step_in_backward(opt)
    return opt


def loss_of(model, seed):
    x = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return model(x + seed).square().mean()


def train(model, opt, steps):
    for step in steps:
        opt.zero_grad()
        loss_of(model, step).backward()
        if not getattr(opt, "_steps_in_backward", bool)():
            opt.step()


def values(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def averaged(model, opt):
    with opt.ema_weights():
        return values(model)


BUILDS = {
    "created": lambda model: co.create("adamw", model, **OPTIONS),
    "named": named,
    "wrapped": lambda model: co.LARS(named(model)),
    "in-backward": in_backward,
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_buffers_are_averaged_as_by_torch_and_restored(build):
    model = make_model()
    mean = get_ema_multi_avg_fn(0.7)
    opt = build(model)
    reference = AveragedModel(model[:2], multi_avg_fn=mean, use_buffers=True)
    for step in range(4):
        train(model, opt, [step])
        reference.update_parameters(model[:2])
        before = values(model)
        expected = {k: v for k, v in values(reference.module).items() if v.is_floating_point()}
        expected |= {key: before[key] for key in ("mask", "repeated", "1.num_batches_tracked")}
        with opt.ema_weights():
            torch.testing.assert_close({key: values(model)[key] for key in expected}, expected)
            with torch.no_grad():
                loss_of(model, 9)  # in training mode, which moves the statistics
        assert_identical(values(model), before)


def test_a_skipped_step_leaves_the_average_of_buffers():
    model = make_model()
    opt = named(model, skip_nonfinite=True)
    train(model, opt, range(2))
    before = averaged(model, opt)["1.running_mean"]
    (loss_of(model, 2) * torch.inf).backward()
    opt.step()
    assert_identical(averaged(model, opt)["1.running_mean"], before)


def by_checkpoint(model, opt):
    other = make_model()
    resumed = named(other)
    # torch cannot load into the expanded buffer.
    other.load_state_dict({k: v for k, v in values(model).items() if k != "repeated"}, strict=False)
    resumed.load_state_dict(through_file(opt.state_dict()))
    return other, resumed


@pytest.mark.parametrize(
    "duplicate",
    [by_checkpoint, lambda *pair: copy.deepcopy(pair), lambda *p: pickle.loads(pickle.dumps(p))],
    ids=["checkpoint", "copy", "pickle"],
)
def test_the_average_of_buffers_resumes(duplicate):
    model = make_model()
    opt = named(model)
    train(model, opt, range(3))
    other, resumed = duplicate(model, opt)
    train(model, opt, range(3, 5))
    train(other, resumed, range(3, 5))
    assert_identical(averaged(other, resumed), averaged(model, opt))


def test_the_average_follows_buffers_that_are_replaced():
    runs = []
    for replaces in (False, True):
        model = make_model()
        opt = named(model)
        for step in range(3):
            train(model, opt, [step])
            if replaces:
                model[1].running_mean = model[1].running_mean.clone()
        runs.append(averaged(model, opt))
    assert_identical(*runs)


def test_a_replay_averages_the_buffers_at_the_current_decay():
    runs = []
    for replays in (False, True):
        model = make_model()
        opt = named(model)
        train(model, opt, [0])
        with (rehearsal := Rehearsal()).recording():
            opt.step()
        model[1].running_mean += 1
        opt.param_groups[0]["ema_decay"] = 0.25
        opt.sync_hyperparameters()
        if replays:
            rehearsal.replay()
        else:
            opt.step()
        runs.append(averaged(model, opt))
    assert_identical(*runs)


def test_a_replay_follows_a_decay_that_is_a_tensor():
    runs = []
    for replays in (False, True):
        params = make_params()
        decay = torch.tensor(0.5)
        opt = ADAMW.build(params, ema_decay=decay)
        run_steps(ADAMW, opt, params, [1, 3, 2])
        with (rehearsal := Rehearsal()).recording():
            opt.step()
        for value in (0.25, 0.875, 0.5):
            decay.fill_(value)
            if replays:
                rehearsal.replay()
            else:
                opt.step()
        runs.append([opt.state[p]["weight_ema"] for p in params])
    assert_identical(*runs)


@pytest.mark.parametrize("wrap", [lambda opt: opt, co.LARS], ids=["plain", "wrapped"])
def test_a_training_checkpoint_inside_the_block_is_refused(wrap):
    model = make_model()
    opt = wrap(named(model))
    train(model, opt, range(2))
    saved = through_file(opt.state_dict())
    with opt.ema_weights():
        for save in (opt.state_dict, lambda: pickle.dumps(opt)):
            with pytest.raises(RuntimeError, match="would resume from the average"):
                save()
        with pytest.raises(RuntimeError, match="a load inside"):
            opt.load_state_dict(saved)
    opt.load_state_dict(saved)


@pytest.mark.parametrize("way", ["float", "tensor", "resumed", "in-backward"])
def test_a_changed_decay_acts_only_from_then_on(way):
    params = make_params()
    config = BY_NAME["overlap-sgd"] if way == "in-backward" else ADAMW
    opt = config.build(params, ema_decay=torch.tensor(0.5).double() if way == "tensor" else 0.5)
    run_steps(config, opt, params, [1])
    expected = [p.detach().clone() for p in params]
    # At each of these steps the same tensors have no gradient.
    for step, decay in ((1, 0.5), (2, 0.875), (2, 0.875), (2, 0.0), (2, 0.25), (1, 1.0), (2, 0.5)):
        for each in (0.125, decay):  # the first is never in force
            if way == "tensor":
                opt.param_groups[0]["ema_decay"].fill_(each)
            else:
                opt.param_groups[0]["ema_decay"] = each
            if way == "resumed":
                saved, opt = through_file(opt.state_dict()), config.build(params)
                opt.load_state_dict(saved)
        run_steps(config, opt, params, [step])
        expected = [a.lerp(p.detach(), 1 - decay) for a, p in zip(expected, params, strict=True)]
        with opt.ema_weights():
            torch.testing.assert_close([p.detach() for p in params], expected)


def test_a_change_of_decay_does_not_reach_back_over_idle_steps():
    params = make_params()
    opt = ADAMW.build(params, ema_decay=0.5)
    run_steps(ADAMW, opt, params, [1, 3, 2, 2, 2])
    model = nn.ParameterList(params)
    before = averaged(model, opt)
    opt.param_groups[0]["ema_decay"] = 0.999
    torch.testing.assert_close(averaged(model, opt), before)


def test_autocast_keeps_no_copy_of_the_other_weights():
    model = nn.Linear(4, 4)
    x = torch.ones(1, 4)
    opt = co.SGD(model.parameters(), lr=1.0, ema_decay=0.9, compile=False)
    for _ in range(3):
        model(x).sum().backward()
        opt.step()
    with opt.ema_weights(), torch.autocast("cpu"):
        expected = model(x)
    with torch.autocast("cpu"):
        raw = model(x)
        with opt.ema_weights():
            assert_identical(model(x), expected)
        assert_identical(model(x), raw)


def test_a_wrapper_passes_on_a_change_of_mode():
    inner = co.AdamWScheduleFree(make_params(), compile=False)
    opt = co.LARS(inner)
    opt.train()
    assert inner.param_groups[0]["train_mode"]
    assert not hasattr(co.LARS(ADAMW.build(make_params())), "train")


def test_naming_a_model_needs_an_average_and_the_checkpoints_buffers():
    model = make_model()
    with pytest.raises(RuntimeError, match="only with ema_decay"):
        co.AdamW(model.parameters(), compile=False).average_buffers(model)
    opt = named(model)
    train(model, opt, [0])
    del model.mask
    with pytest.raises(ValueError, match="averages of 4 buffers, but the model has 3"):
        named(model).load_state_dict(opt.state_dict())


@pytest.mark.parametrize("way", ["step", "in-backward", "replay"])
def test_an_edit_of_an_idle_weight_counts_from_when_it_was_made(way):
    params = make_params([(4, 3), (5,)])
    model = nn.ParameterList(params)
    config = BY_NAME["overlap-sgd"] if way == "in-backward" else ADAMW
    opt = config.build(params, ema_decay=0.9)
    reference = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    grads = [torch.ones_like(p) for p in params]
    for step in range(10):
        if step == 8:
            params[0].data.add_(1.0)
        if way == "replay" and step == 3:
            with (rehearsal := Rehearsal()).recording():
                opt.step()
        elif way == "replay" and step > 3:
            rehearsal.replay()
        else:
            config.step(opt, params, grads if step < 2 else [None, grads[1]])
        reference.update_parameters(model)
    params[0].data.add_(1.0)  # no step has seen this one
    torch.testing.assert_close(averaged(model, opt), values(reference.module))


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, co.LoadPlanner])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_after_a_partial_load_the_average_starts_from_the_loaded_model(planner, tmp_path):
    trained, model = make_model()[:2], make_model()[:2]
    theirs = torch.optim.AdamW(trained.parameters(), lr=1.0)
    train(trained, theirs, range(3))
    dcp.save(dict(zip("mo", get_state_dict(trained, theirs), strict=True)), checkpoint_id=tmp_path)

    opt = named(model, ema_decay=0.999)
    state = dict(zip("mo", get_state_dict(model, opt), strict=True))
    dcp.load(state, checkpoint_id=tmp_path, planner=planner(allow_partial_load=True))
    set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_identical(averaged(model, opt), before := values(trained))
    train(model, opt, [3])
    after = values(model)
    found = averaged(model, opt)
    torch.testing.assert_close(found["0.weight"], before["0.weight"].lerp(after["0.weight"], 0.001))
    torch.testing.assert_close(found["1.running_mean"], after["1.running_mean"])


def test_a_graphed_update_follows_a_changing_decay_in_its_buffers():
    def run(wrap):
        model = make_model()
        opt = named(model)

        @wrap
        def update(x):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

        for step in range(8):
            opt.param_groups[0]["ema_decay"] = 0.9 - 0.1 * step
            update(torch.arange(24.0, dtype=torch.float64).view(8, 3).sin() * (step + 1))
        return averaged(model, opt), update

    expected, _ = run(lambda function: function)
    found, update = run(co.graphed(rehearse=True))
    assert update.replays > 0
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("disturbance", ["recomputing", "releasing"])
def test_a_step_in_backward_averages_buffers_as_an_ordinary_one(disturbance):
    def run(build):
        model = make_model()
        opt = build(model)
        for step in range(3):
            x = torch.arange(24.0, dtype=torch.float64).view(8, 3).sin() * (step + 1)
            x.requires_grad_()
            if disturbance == "releasing":
                x.register_hook(lambda grad: opt.release_buffers())
                output = model(x)
            else:
                output = checkpoint(model, x, use_reentrant=False)
            output.square().mean().backward()
            if build is named:
                opt.step()
                opt.zero_grad()
        return averaged(model, opt)

    torch.testing.assert_close(run(in_backward), run(named))
