"""Stepping during the backward pass gives what stepping after it gives."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from tests.engine.models import batch, large_shape, loss_of, make_model, refused, train
from tests.support import assert_identical, assert_matches, make_params, snapshot
from tests.table import BY_NAME, over

RULES = ["adamw", "lamb", "sgdlars"]


class Twins:
    """One model that steps in backward, and an equal one that steps after it."""

    def __init__(self, config, device, edit=lambda model: None):
        self.model, self.twin = make_model(device), make_model(device)
        self.edit(edit)
        self.opt = config.build(config.groups(list(self.model.parameters())))
        self.reference = config.build(config.groups(list(self.twin.parameters())))
        self.handle = co.step_in_backward(self.opt)

    def edit(self, change):
        change(self.model)
        change(self.twin)

    def run(self, steps, loss=loss_of):
        for step in steps:
            loss(self.model, step).backward()
            assert all(p.grad is None for p in self.model.parameters())
            train(self.twin, self.reference, [step])
            assert_matches(self.opt, self.reference)


def tie(model):
    model[5].weight = model[0].weight


def checkpointed(reentrant):
    def loss(model, seed):
        x = out = batch(model, seed).requires_grad_()
        for part in (model[:2], model[2:4], model[4:]):
            out = checkpoint(part, out, use_reentrant=reentrant)
        return (out - x).square().mean()

    return loss


@over([*RULES, "agc-sgd", "sparse-lamb"])
@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_equals_ordinary_steps_under_a_scheduler(config, device):
    twins = Twins(config, device)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (twins.opt, twins.reference)]
    for step in range(3):
        twins.run([step])
        for scheduler in schedulers:
            scheduler.step()


def microbatches(model, step):
    """Only the first one reaches the last layer, which is large."""
    return [loss_of(model, step), loss_of(model[:5], step + 1), loss_of(model[:5], step + 2)]


@over([*RULES, "adalite"])
def test_accumulated_microbatches_make_one_step(config, device):
    twins = Twins(config, device)
    for step in range(2):
        *earlier, last = microbatches(twins.model, step)
        before = snapshot(twins.opt)
        with twins.handle.accumulating():
            for loss in earlier:
                with twins.handle.accumulating():
                    pass
                loss.backward()
        assert_identical(snapshot(twins.opt), before)
        last.backward()
        assert all(p.grad is None for p in twins.model.parameters())

        twins.reference.zero_grad()
        sum(microbatches(twins.twin, step)).backward()
        twins.reference.step()
        assert_matches(twins.opt, twins.reference)


@pytest.mark.parametrize("calls", [(), ("init",), ("init", "remove_hooks")], ids=repr)
def test_step_only_adds_up_while_accumulating(device, calls):
    model, twin = make_model(device), make_model(device)
    opt, reference = (co.Adalite(m, lr=0.01, compile=False) for m in (model, twin))
    for name in calls:
        getattr(opt, name)()
    *earlier, last = microbatches(model, 0)
    with opt.accumulating():
        for loss in earlier:
            opt.step(loss)
    opt.step(last)
    reference.step(sum(microbatches(twin, 0)))
    assert_matches(opt, reference)


@over(["adamw", "sgdlars"])
@pytest.mark.parametrize("inner", [False, True])
def test_a_pass_is_refused_whenever_a_step_would_be(config, inner, device, monkeypatch):
    def refuse():
        raise RuntimeError("not ready")

    twins = Twins(config, device)
    twins.run([0])
    layer = getattr(twins.opt, "optim", twins.opt) if inner else twins.opt
    with twins.handle.accumulating():
        loss_of(twins.model, 6).backward()
    with monkeypatch.context() as patch, refused(twins.opt, RuntimeError, "not ready"):
        patch.setattr(layer, "_check_ready", refuse)
        loss_of(twins.model, 7).backward()
    twins.run([1])


@over(RULES)
def test_after_removal_steps_are_ordinary(config, device):
    twins = Twins(config, device)
    assert co.step_in_backward(twins.opt) is twins.handle
    twins.run([0])
    twins.handle.remove()
    twins.handle.remove()
    train(twins.model, twins.opt, [1])
    assert all(p.grad is not None for p in twins.model.parameters())
    train(twins.twin, twins.reference, [1])
    twins.opt.zero_grad()
    co.step_in_backward(twins.opt)
    twins.run([2])


@over([*RULES, "adalite"])
def test_hooks_go_with_the_optimizer(config, device):
    model = make_model(device)
    opt = config.build(list(model.parameters()))
    co.step_in_backward(opt)
    loss_of(model, 0).backward()
    del opt
    before = [p.detach().clone() for p in model.parameters()]
    loss_of(model, 1).backward()
    assert all(p.grad is not None for p in model.parameters())
    assert_identical([p.data for p in model.parameters()], before)


@over(["lamb"])
@pytest.mark.parametrize("loss", [loss_of, checkpointed(False)], ids=["plain", "checkpointed"])
def test_tied_weights_update_once(config, device, loss):
    Twins(config, device, tie).run(range(2), loss)


@over(["lamb"])
def test_reentrant_checkpointing_is_one_step(config, device):
    Twins(config, device).run(range(2), checkpointed(True))


@over(["lamb"])
def test_a_second_firing_is_refused(config, device):
    twins = Twins(config, device, tie)
    with pytest.raises(RuntimeError, match=r"arrived twice.*use_reentrant=False"):
        checkpointed(True)(twins.model, 0).backward()
    loss_of(twins.model, 0).backward()
    assert twins.opt.state[twins.model[0].weight]["step"] == 1


@over(["adamw"])
@pytest.mark.parametrize("loss", [loss_of, checkpointed(True)], ids=["plain", "reentrant"])
def test_a_failed_backward_leaves_no_gradient_for_the_next(config, device, loss):
    def fail(*_):
        raise ArithmeticError

    twins = Twins(config, device)
    twins.run([0])
    # Only small tensors come before this one, and they wait for the end of the pass.
    handle = twins.model[4].register_full_backward_pre_hook(fail)
    with refused(twins.opt, ArithmeticError, None):
        loss(twins.model, 7).backward()
    handle.remove()
    twins.run([1])


@over(["adamw"])
@pytest.mark.parametrize("keep_others", [True, False], ids=["beside-others", "in-their-place"])
def test_unfreezing(config, device, keep_others):
    twins = Twins(config, device, lambda model: model[1:3].requires_grad_(False))
    twins.run([0])
    twins.edit(lambda model: model.requires_grad_(keep_others)[1:3].requires_grad_())
    twins.run([1, 2])


@over(["adamw"])
def test_moves_loads_and_late_groups(config, device):
    twins = Twins(config, device)
    twins.run([0])
    for p in twins.model.parameters():
        p.data = p.data.clone()
    twins.run([1])
    twins.opt.load_state_dict(twins.reference.state_dict())
    twins.run([2])
    for model, opt in ((twins.model, twins.opt), (twins.twin, twins.reference)):
        model.append(make_model(device)[0])
        opt.add_param_group({"params": model[-1].parameters()})
    twins.run([3, 4])


@over(["adamw", "overlap-sgd", "adalite"])
def test_large_gradients_are_freed_as_they_come(config, device):
    params = make_params([large_shape(device)] * 5, device=device)
    opt = config.build(params)
    co.step_in_backward(opt)
    storages, alive = [], []

    def watch(grad):
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(grad.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in storages))

    x = torch.ones_like(params[0])
    for p in params:
        p.register_hook(watch)
        x = (x * p).tanh()
    x.sum().backward()
    assert alive == [1] * 5


@pytest.mark.parametrize(
    ("name", "extras", "reason"),
    [
        ("adamw", {"max_grad_norm": 1.0}, "max_grad_norm"),
        ("sgdlars", {"skip_nonfinite": True}, "skip_nonfinite"),
        ("adalite", {"max_grad_norm": 1.0}, "max_grad_norm"),
        ("delta-adagrad", {}, "sum over tensors"),
        ("lars-torch-sgd", {}, "from elsewhere"),
    ],
)
def test_what_needs_every_gradient_is_refused(name, extras, reason):
    model = make_model("cpu")
    with pytest.raises(ValueError, match=reason):
        co.step_in_backward(BY_NAME[name].build(list(model.parameters()), **extras))
    loss_of(model, 0).backward()
    assert all(p.grad is not None for p in model.parameters())


def test_a_torch_optimizer_is_refused():
    with pytest.raises(TypeError, match="convert"):
        co.step_in_backward(torch.optim.AdamW(make_params()))


def test_a_second_optimizer_on_hooked_weights_is_refused():
    model = make_model("cpu")
    first, second = (co.OverlapSGD(model, lr=0.1, compile=False) for _ in range(2))
    first.init()
    with pytest.raises(ValueError, match="another optimizer"):
        second.init()
    first.remove_hooks()
    second.init()


@pytest.mark.parametrize("cls", [co.OverlapSGD, co.Adalite])
@pytest.mark.parametrize("calls", [(), ("init", "init"), ("init", "remove_hooks")], ids=repr)
def test_step_updates_once_whatever_was_called_before(cls, device, calls):
    results = []
    for names in (calls, ["init"]):
        model = make_model(device)
        opt = cls(model, compile=False)
        for name in names:
            getattr(opt, name)()
        with refused(opt, ValueError, "no lr"):
            opt.step(loss_of(model, 0))
        opt.step(loss_of(model, 0), 0.01)
        opt.step(loss_of(model, 1))
        assert all(p.grad is None for p in model.parameters())
        results.append(snapshot(opt))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@over(["sgdlars"])
@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_a_scheduler_on_the_wrapped_optimizer(config, device):
    twins = Twins(config, device)
    inner = (twins.opt.optim, twins.reference.optim)
    schedulers = [torch.optim.lr_scheduler.StepLR(opt, 1, 0.5) for opt in inner]
    for step in range(2):
        twins.run([step])
        for scheduler in schedulers:
            scheduler.step()
