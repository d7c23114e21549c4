"""Hooks run before DDP and FSDP average the gradients, so stepping in backward is refused."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.common import loss_on, make_model, shard_model, whole
from tests.distributed.ranks import one_worker
from tests.support import assert_identical

pytestmark = one_worker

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


def wrap_after_attaching(name):
    inner = make_model()
    opt = attach(name, inner)
    wrapped = DistributedDataParallel(inner)
    with pytest.raises(ValueError) as caught:
        loss_on(wrapped, 0, split=True).backward()
    del opt
    return str(caught.value), weights(inner)


@pytest.mark.parametrize("name", ["OverlapSGD", "AdamW"])
def test_refused_when_ddp_comes_after_the_hooks(ranks, name):
    for message, after in ranks.run(wrap_after_attaching, name):
        assert "DistributedDataParallel" in message
        assert_identical(after, weights(make_model()))


def train_beside_a_wrapped_model():
    other, model = DistributedDataParallel(make_model()), make_model()
    attach("OverlapSGD", model).step(loss_on(model, 0, split=False))
    del other
    return weights(model)


def test_a_model_that_is_not_wrapped_may_step_in_backward(ranks):
    model = make_model()
    loss_on(model, 0, split=False).backward()
    expected = [(param - 0.1 * param.grad).detach() for param in model.parameters()]
    for after in ranks.run(train_beside_a_wrapped_model):
        torch.testing.assert_close(after, expected)
