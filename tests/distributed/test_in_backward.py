"""Hooks run before DDP and FSDP average the gradients, so stepping in backward is refused."""

import gc
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_module
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.common import loss_on, make_model, mesh, shard_model, whole
from tests.distributed.ranks import ON_RANKS, WORLD
from tests.support import assert_identical

pytestmark = ON_RANKS

WRAPPERS = {"DDP": DistributedDataParallel, "FSDP": shard_model}


def attach(name, model):
    if name == "AdamW":
        opt = co.AdamW(model.parameters(), compile=False)
        co.step_in_backward(opt)
    else:
        opt = getattr(co, name)(model, lr=0.1, compile=False)
        opt.init()
    return opt


def weights(model):
    return [whole(param) for param in model.parameters()]


def attach_after_wrapping(name, wrapper, given):
    inner = make_model()
    wrapped = WRAPPERS[wrapper](inner)
    with pytest.raises(ValueError) as caught:
        attach(name, {"wrapper": wrapped, "inner module": inner, "one layer": inner[4]}[given])
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("OverlapSGD", "wrapper"),
        ("Adalite", "inner module"),
        ("AdamW", "inner module"),
        ("OverlapSGD", "one layer"),
    ],
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_refused_on_a_wrapped_model(ranks, name, wrapper, given):
    for message in ranks.run(attach_after_wrapping, name, wrapper, given):
        assert "cannot step in backward" in message
        assert wrapper in message


def shard_first_layer(model):
    fully_shard(model[0], mesh=mesh(WORLD))
    return model


def shard_whole(model):
    return fully_shard(model, mesh=mesh(WORLD))


def replicate(model):
    return distribute_module(model, mesh(WORLD))


def flatten_keeping_parameters(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def flatten(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def wrap_after_attaching(name, wrap, passes):
    inner = make_model(wide=True)
    opt = attach(name, inner)
    for step in range(passes):
        loss_on(inner, step, split=False).backward()
    held = opt.param_groups[0]["params"]
    before = [whole(param) for param in held]
    with pytest.raises(RuntimeError) as caught:
        wrapped = wrap(inner)
        loss = loss_on(wrapped, 0, split=True)
        if name == "AdamW":
            loss.backward()
        else:
            opt.step(loss)
    if wrap is not flatten_keeping_parameters:  # whose constructor has cut them into shards
        assert_identical([whole(param) for param in held], before)
    return str(caught.value)


@pytest.mark.parametrize("passes", [0, 2])
@pytest.mark.parametrize(
    ("name", "wrap", "named"),
    [
        ("OverlapSGD", DistributedDataParallel, "under DistributedDataParallel"),
        ("AdamW", DistributedDataParallel, "under DistributedDataParallel"),
        ("AdamW", flatten, "under FullyShardedDataParallel"),
        ("AdamW", shard_first_layer, "under FSDP"),
        ("OverlapSGD", shard_model, "under FSDP"),
        ("AdamW", shard_whole, "under FSDP"),
        ("AdamW", flatten_keeping_parameters, "under FullyShardedDataParallel"),
        ("AdamW", replicate, "under DTensors"),
    ],
)
def test_refused_when_the_wrapper_comes_after_the_hooks(ranks, name, wrap, named, passes):
    for message in ranks.run(wrap_after_attaching, name, wrap, passes):
        assert named in message


def add_wrapped_parameters():
    model = make_model()
    other = DistributedDataParallel(make_model())
    opt = attach("AdamW", model)
    loss_on(model, 0, split=False).backward()
    opt.add_param_group({"params": other.parameters()})
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        loss_on(model, 1, split=False).backward()


def test_refused_when_wrapped_parameters_join_the_optimizer(ranks):
    ranks.run(add_wrapped_parameters)


def wrap_and_remove_hooks():
    model = make_model()
    opt = attach("OverlapSGD", model)
    wrapped = DistributedDataParallel(model)
    opt.remove_hooks()
    opt.step(loss_on(wrapped, 0, split=True))
    return weights(model)


def after_one_step():
    model = make_model()
    loss_on(model, 0, split=False).backward()
    return [(param - 0.1 * param.grad).detach() for param in model.parameters()]


def test_without_its_hooks_the_optimizer_trains_under_ddp(ranks):
    for after in ranks.run(wrap_and_remove_hooks):
        torch.testing.assert_close(after, after_one_step())


def train_beside_a_wrapped_model():
    model = make_model()
    opt = attach("OverlapSGD", model)
    other = DistributedDataParallel(make_model())
    with mock.patch.object(gc, "get_objects", side_effect=AssertionError("a pass searched")):
        opt.step(loss_on(model, 0, split=False))
    del other
    return weights(model)


def test_a_model_that_is_not_wrapped_may_step_in_backward(ranks):
    for after in ranks.run(train_beside_a_wrapped_model):
        torch.testing.assert_close(after, after_one_step())
