"""What the user drops is freed at once, with the cyclic collector off."""

import gc
import sys
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import compiled_optim as co
from tests.engine.models import loss_of, make_model, mixed_params, train
from tests.support import assert_matches, make_grads, make_params, params_of, run_steps, set_grads
from tests.table import MAIN, STATE_KINDS, over

pytestmark = [pytest.mark.xdist_group("Adam"), pytest.mark.usefixtures("large_from_1024")]
SHAPES = [(4, 4), (4, 4), (7,), (40, 33)]


@pytest.fixture(autouse=True)
def no_collector():
    torch.optim.SGD(make_params())  # its first imports leave their callers' frames in a cycle
    gc.disable()
    yield
    gc.enable()


def watch(*tensors):
    """A function that counts how many of the tensors, and of their storages, are alive."""
    objects = [weakref.ref(tensor) for tensor in tensors]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    return lambda: (
        sum(ref() is not None for ref in objects) + sum(not ref.expired() for ref in storages)
    )


def everything_of(opt):
    params = params_of(opt)
    state = [v for entry in opt.state.values() for v in entry.values() if torch.is_tensor(v)]
    return [*params, *(p.grad for p in params if p.grad is not None), *state]


@over(MAIN)
def test_a_dropped_optimizer_frees_weights_gradients_and_state(config):
    params = make_params(SHAPES, torch.float32)
    opt = config.build(config.groups(params))
    for step in range(2):
        config.step(opt, params, make_grads(params, step))
    alive = watch(*everything_of(opt))
    del params, opt
    assert alive() == 0


@pytest.mark.parametrize("in_backward", [False, True])
def test_so_does_a_model_that_has_trained(tracked, in_backward):
    model = make_model("cpu", torch.float32)
    opt = co.AdamW(model.parameters(), compile=tracked)
    if in_backward:
        co.step_in_backward(opt)
        loss_of(model, 0).backward()
    else:
        train(model, opt, range(3))
    alive = watch(*everything_of(opt))
    del model, opt
    assert alive() == 0


def test_weights_can_still_be_swapped():
    """That is how `Module.to` may convert them, and a weak reference to one would stop it."""
    model = make_model("cpu", torch.float32)
    opt = co.AdamW(model.parameters(), compile=False)
    co.step_in_backward(opt)
    loss_of(model, 0).backward()
    torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(torch.full((4,), 7.0)))
    assert model[0].bias.tolist() == [7.0] * 4


def from_its_list(opt):
    return opt.param_groups[1]["params"].pop()


def with_its_list(opt):
    (param,), opt.param_groups[1]["params"] = opt.param_groups[1]["params"], []
    return param


def with_its_group(opt):
    return opt.param_groups.pop()["params"][0]


@pytest.mark.parametrize("take_out", [from_its_list, with_its_list, with_its_group])
@pytest.mark.parametrize("shape", [(5, 3), (40, 33)], ids=["small", "large"])
def test_a_parameter_that_is_taken_out_is_freed_before_any_step(tracked, take_out, shape):
    runs = []
    for build in (lambda groups: co.AdamW(groups, compile=tracked), torch.optim.AdamW):
        kept = make_params(SHAPES, torch.float32)
        opt = build([{"params": kept}, {"params": make_params([shape], torch.float32)}])
        for step in range(3):
            set_grads(params_of(opt), make_grads(params_of(opt), step))
            opt.step()
        param = take_out(opt)
        # Small state lies in a buffer with others.
        state = [opt.state[param]["exp_avg"]] if param.numel() > 1024 else []
        alive = watch(param, param.grad, *state)
        del opt.state[param], param, state
        assert alive() == 0
        opt.step()
        runs.append(opt)
    assert_matches(*runs)


def test_a_new_parameter_at_a_freed_ones_address_starts_afresh(tracked):
    runs = []
    for build in (lambda params: co.AdamW(params, compile=tracked), torch.optim.AdamW):
        opt = build(make_params(SHAPES, torch.float32))
        params = opt.param_groups[0]["params"]
        for step, shape in enumerate([(7,), (7,), (7,), (9,), (9,), (7,)]):
            opt.state.pop(params[2], None)
            for _ in range(2):  # the second is likely to get the first's address
                params[2] = make_params([shape], torch.float32, seed=step)[0]
            set_grads(params, make_grads(params, step))
            opt.step()
        runs.append(opt)
    assert_matches(*runs)


@pytest.mark.parametrize("way", ["created", "converted", "wrapped", "in-backward"])
def test_a_model_whose_buffers_are_averaged_is_freed(way):
    def trial():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        if way == "converted":
            opt = co.convert(torch.optim.AdamW(model.parameters()), ema_decay=0.5, compile=False)
        else:
            opt = co.create("adamw", model, ema_decay=0.5, compile=False)
        # As in a LightningModule, the model refers to its optimizer.
        model.optimizer = opt = co.LARS(opt) if way == "wrapped" else opt
        opt.average_buffers(model)
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
        if way == "in-backward":
            co.step_in_backward(opt)
        model(torch.randn(4, 3)).sum().backward()
        opt.step()
        scheduler.step()
        with opt.ema_weights():
            pass
        opt.load_state_dict(opt.state_dict())
        return [*map(weakref.ref, (opt, *model.parameters(), *model.buffers()))]

    trial()  # torch's first call of a function can keep its frames
    assert not any(reference() is not None for reference in trial())


@over(["adamw", "sgdlars"])
def test_a_step_keeps_no_gradient_alive(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    grads = [StorageWeakRef(p.grad.untyped_storage()) for p in params]
    opt.zero_grad()
    assert all(storage.expired() for storage in grads)


@over([*STATE_KINDS, "lars-torch-sgd"], exhaustive=MAIN)
def test_a_dropped_optimizer_frees_its_state_and_leaves_the_weights(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    reference = weakref.ref(opt)
    weights = [p.detach().clone() for p in params]
    state = [StorageWeakRef(v.untyped_storage()) for p in params for v in opt.state[p].values()]
    del opt
    assert reference() is None
    assert all(storage.expired() for storage in state)
    assert all(map(torch.equal, params, weights))


@pytest.mark.slow
@over(["adamw"])
def test_ten_thousand_steps_do_not_grow(config, device):
    params = make_params([(5, 3), (7,)], torch.float32, device)
    opt = config.build(params, compile=True)
    grads = make_grads(params, 0)

    def held_after(steps):
        for step in range(steps):
            opt.param_groups[0]["lr"] = 1e-3 / (1 + step)
            set_grads(params, [grads[0], grads[1] if step % 7 else None])
            opt.step()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if params[0].is_cuda else 0

    (blocks, cuda_bytes), (blocks_later, cuda_bytes_later) = held_after(500), held_after(10_000)
    assert blocks_later - blocks < 500
    assert cuda_bytes_later <= cuda_bytes
