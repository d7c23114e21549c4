"""Replicas round alike wherever torch's stay identical, though their histories differ."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical

pytestmark = ON_RANKS


def weights_after(event, precision):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(32, 32).bfloat16())
    opt = co.SGD(model.parameters(), lr=0.02, precision=precision, compile=False)

    def train(steps):
        for _ in range(steps):
            model(torch.randn(8, 32).bfloat16()).square().mean().backward()
            opt.step()
            opt.zero_grad()

    with model.join(enable=event == "uneven inputs"):
        train(3 + rank * (event == "uneven inputs"))
    if event == "rank 0 saves" and rank == 0:
        get_optimizer_state_dict(model.module, opt)  # which takes a step at lr 0
    train(5)
    return [param.detach() for param in model.parameters()]


@pytest.mark.parametrize("precision", [None, "stochastic"])
@pytest.mark.parametrize("event", ["uneven inputs", "rank 0 saves"])
def test_replicas_stay_identical_after_unequal_numbers_of_steps(ranks, event, precision):
    assert_identical(*ranks.run(weights_after, event, precision))
