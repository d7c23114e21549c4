"""capture_step beside the loop that it replaces: with a graph on CUDA, and without on a CPU."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import compiled_optim as co
from tests.graphs.replay import no_host_sync
from tests.graphs.simulation import simulate_graphs
from tests.support import assert_identical, assert_matches, snapshot
from tests.table import BY_NAME, MAIN, STEP_KINDS, over


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "simulated":
        simulate_graphs(monkeypatch)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def batch(number, device, size=8):
    generator = torch.Generator().manual_seed(number)
    return [torch.randn(size, width, generator=generator).to(device) for width in (6, 3)]


class Trainer:
    def __init__(self, config, device, helper, norm=True, compile=False, **options):
        torch.manual_seed(0)
        middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] * norm
        self.model = nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))
        self.model.to(device)
        self.config, self.device = config, device
        extras = options.pop("extras", {})
        self.opt = config.build(list(self.model.parameters()), compile, **extras)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.opt, 10)
        self.step = self.plain_step
        if helper:
            self.step = co.capture_step(self.loss, self.model, self.opt, **options)

    def loss(self, x, y):
        return functional.mse_loss(self.model(x), y)

    def plain_step(self, x, y):
        def closure():
            self.opt.zero_grad()
            loss = self.loss(x, y)
            loss.backward()
            return loss.detach()

        return self.opt.step(closure)

    def run(self, numbers, size=8):
        losses = []
        for number in numbers:
            torch.manual_seed(number)
            losses.append(self.step(*batch(number, self.device, size)))
            self.scheduler.step()
        return losses


def pair(name, device, **options):
    return [Trainer(BY_NAME[name], device, helper, **options) for helper in (True, False)]


def assert_same(ours, plain):
    assert_identical(ours.model.state_dict(), plain.model.state_dict())
    assert_identical(snapshot(ours.opt), snapshot(plain.opt))


@pytest.mark.slow
@over([config for config in STEP_KINDS if config in MAIN], exhaustive=MAIN)
def test_it_equals_the_plain_loop_with_batch_norm_dropout_and_a_scheduler(config, device):
    ours, plain = pair(config.name, device, compile=device.type == "cuda")
    assert_identical(ours.run(range(5)), plain.run(range(5)))
    assert_same(ours, plain)


def test_a_call_never_waits_for_the_device(device):
    ours, plain = pair("lamb", device, extras=dict(max_grad_norm=0.1, skip_nonfinite=True))
    ours.run([0]), plain.run([0, 1])
    inputs = batch(1, device)
    torch.manual_seed(1)
    with no_host_sync(device):
        ours.step(*inputs)
    assert_same(ours, plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hooked"), [("sgd", False), ("sgd", True), ("sgdlars", True), ("adalite", False)]
)
def test_accumulating_uneven_parts_equals_the_whole_batch(name, hooked, device):
    ours, plain = pair(name, device, norm=False, accumulate=3)
    if hooked:
        co.step_in_backward(ours.opt)
    torch.testing.assert_close(ours.run(range(4)), plain.run(range(4)))
    assert_matches(ours.opt, plain.opt)


@pytest.mark.slow
@over(["adamw", "sgdlars"])
@pytest.mark.parametrize("inner", [False, True])
def test_a_replay_is_refused_whenever_a_step_would_be(config, inner, device, monkeypatch):
    def refuse():
        raise RuntimeError("not ready")

    ours, plain = pair(config.name, device)
    ours.run(range(2)), plain.run(range(3))
    layer = getattr(ours.opt, "optim", ours.opt) if inner else ours.opt
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="not ready"):
        patch.setattr(layer, "_check_ready", refuse, raising=False)
        ours.run([9])
    ours.run([2])
    assert_same(ours, plain)


@pytest.mark.cuda
def test_a_loss_that_is_kept_from_the_default_stream_is_named():
    ours, plain = pair("adamw", torch.device("cuda"), norm=False)
    kept = ours.loss(*batch(0, ours.device))
    with pytest.raises(RuntimeError, match="delete or detach"):
        ours.run([0, 1])
    del kept
    ours.run([1]), plain.run([0, 1])
    assert_same(ours, plain)


def new_group(trainer):
    trainer.model[0].extra = extra = nn.Parameter(torch.ones(16, device=trainer.device))
    trainer.model[0].register_forward_hook(lambda module, inputs, output: output * extra)
    trainer.opt.add_param_group({"params": [extra], "initial_lr": 0.01})
    trainer.scheduler.base_lrs.append(0.01)


def moved_parameter(trainer):
    trainer.model[0].weight.data = trainer.model[0].weight.data * 2


def moved_gradient(trainer):
    trainer.model[0].weight.grad = torch.ones_like(trainer.model[0].weight)


def moved_buffer(trainer):
    trainer.model[1].running_mean = trainer.model[1].running_mean + 1


def tensor_lr(trainer):
    trainer.opt.param_groups[0]["lr"] = torch.tensor(0.3, device=trainer.device)


def resume(trainer):
    saved = copy.deepcopy(trainer.opt.state_dict())
    trainer.run([7])
    trainer.opt.load_state_dict(saved)


CHANGES = {
    **{f.__name__: f for f in (new_group, moved_parameter, moved_gradient, moved_buffer)},
    "tensor_lr": tensor_lr,
    "resume": resume,
    "other_shapes": lambda trainer: [trainer.run([9], size) for size in range(2, 8)],
    "eval_mode": lambda trainer: trainer.model.eval(),
    "frozen_weight": lambda trainer: trainer.model[0].weight.requires_grad_(False),
    "new_option": lambda trainer: trainer.opt.param_groups[0].update(amsgrad=True),
    "cleared_state": lambda trainer: trainer.opt.state.clear(),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_makes_a_stale_step(change, device):
    ours, plain = pair("adamw", device)
    for trainer in (ours, plain):
        trainer.run(range(2))
        CHANGES[change](trainer)
        trainer.run(range(2, 5))
    assert_same(ours, plain)


@pytest.mark.parametrize(
    "device", ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_every_call_after_the_first_replays_and_the_warm_up_leaves_no_trace(device):
    trainer, calls = Trainer(BY_NAME["adamw"], device, helper=True), []
    trainer.opt.prepare()  # a CPU's eager steps move weights first
    trainer.model.register_forward_hook(lambda *_: calls.append(1))
    trainer.run(range(5))
    resume(trainer)
    trainer.run(range(2))
    assert len(calls) == 8 and trainer.step.replays == 7
    assert trainer.step.explain().startswith("train_step(): 7 replays, 1 plain call, 1 capture")


def test_it_follows_what_the_loss_reads_and_draws(device):
    def run(helper):
        trainer, scale = Trainer(BY_NAME["adamw"], device, helper=False), [1.0]
        loss, draws = trainer.loss, random.Random(0)
        trainer.loss = lambda x, y: loss(x, y) * (scale[0] or draws.random())
        if helper:
            trainer.step = co.capture_step(trainer.loss, trainer.model, trainer.opt)
        for scale[0] in (1.0, 3.0, 0.0):
            trainer.run(range(3))
        return trainer

    assert_same(run(True), run(False))


@pytest.mark.parametrize(
    "device", ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_a_read_on_the_host_is_refused(device):
    trainer = Trainer(BY_NAME["adamw"], device, helper=False)
    trainer.opt.prepare()
    step = co.capture_step(
        lambda x, y: trainer.loss(x, y * x.sum().item()), trainer.model, trainer.opt
    )
    with pytest.raises(RuntimeError, match=r"(?s)reads a tensor's value.*x\.sum\(\)\.item"):
        for number in range(2):
            step(*batch(number, device))


@pytest.mark.slow
@over(["adamw", "delta-adagrad", "sgdlars"])
def test_a_scaler_backs_off_and_grows_inside_the_step(config, device):
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, growth_interval=2)
    options = dict(norm=False, scaler=scaler, extras=dict(fused_unscale=True))
    ours, plain = pair(config.name, device, **options)
    ours.run(range(2)), plain.run(range(2))
    assert scaler.get_scale() == 2.0**11
    x, y = batch(0, device)
    ours.step(x, y * torch.inf)
    assert (scaler.get_scale(), ours.opt.skipped_steps) == (2.0**10, 1)
    assert_matches(ours.opt, plain.opt)


def test_batches_may_be_nested_and_on_the_cpu(device):
    ours, plain = pair("sgd", device, norm=False)

    def loss(data, *, scale):
        return ours.loss(data["x"], data["y"][0]) * scale

    step = co.capture_step(loss, ours.model, ours.opt)
    for number in range(2):
        x, y = batch(number, "cpu")
        step({"x": x, "y": [y]}, scale=1)
        plain.step(x.to(device), y.to(device))
    assert_same(ours, plain)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_model_trains(device):
    torch.manual_seed(0)
    plain = nn.Linear(6, 3).to(device)
    scripted = torch.jit.script(copy.deepcopy(plain))
    optimizer, reference = (co.SGD(m.parameters(), 0.1, compile=False) for m in (scripted, plain))
    step = co.capture_step(lambda x, y: functional.mse_loss(scripted(x), y), scripted, optimizer)
    for number in range(3):
        x, y = batch(number, device)
        step(x, y)
        reference.zero_grad()
        functional.mse_loss(plain(x), y).backward()
        reference.step()
    torch.testing.assert_close(scripted.state_dict(), plain.state_dict())


def test_bad_arguments_are_named():
    trainer = Trainer(BY_NAME["adamw"], torch.device("cpu"), helper=False)
    model, opt, (x, y) = trainer.model, trainer.opt, batch(0, "cpu")
    with pytest.raises(TypeError, match="convert"):
        co.capture_step(trainer.loss, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match=r"compiled_optim\.graphed"):
        co.capture_step(trainer.loss, [model], [opt])
    with pytest.raises(ValueError, match="accumulate must be"):
        co.capture_step(trainer.loss, model, opt, accumulate=0)
    with pytest.raises(ValueError, match="fused_unscale=True"):
        co.capture_step(trainer.loss, model, opt, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(TypeError, match="must return the loss"):
        co.capture_step(model, model, opt)(x)
    with pytest.raises(ValueError, match="one first dimension"):
        co.capture_step(trainer.loss, model, opt, accumulate=2)(x, y[:4])
    with pytest.raises(ValueError, match="empty batch"):
        co.capture_step(trainer.loss, model, opt, accumulate=2)(x[:0], y[:0])
    with pytest.raises(TypeError, match="process_group must be"):
        co.capture_step(trainer.loss, model, opt, process_group=[0, 1])
    overlap = co.OverlapSGD(model, lr=0.1, compile=False)
    with pytest.raises(RuntimeError, match="pass accumulate="), overlap.accumulating():
        co.capture_step(trainer.loss, model, overlap)(x, y)


@pytest.mark.xdist_group("Adam")
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("part", ["step", "model"])
def test_the_step_works_inside_and_beside_a_users_torch_compile(part, device):
    ours, plain = (Trainer(BY_NAME["adamw"], device, False, False, True) for _ in range(2))
    loss_fn = torch.compile(ours.loss, mode="reduce-overhead") if part == "model" else ours.loss

    def step(x, y):
        ours.opt.zero_grad()
        loss = loss_fn(x, y)
        loss.backward()
        ours.opt.step()

    ours.step = torch.compile(step) if part == "step" else step
    ours.run(range(5)), plain.run(range(5))
    assert ours.opt.compiled
    assert_matches(ours.opt, plain.opt, 1e-3)
