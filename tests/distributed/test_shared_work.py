"""The ranks of DDP share matrix work where they all take the same step, and else do it alone."""

import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from compiled_optim.matrices import replicas
from compiled_optim.rules import newton_schulz
from tests.distributed.common import assert_all_near, gather
from tests.distributed.ranks import one_worker
from tests.support import assert_identical

pytestmark = one_worker
LAYERS, STEPS = 4, 4
OPTIONS = {
    "Muon": dict(lr=0.02, ns_dtype=torch.float64),
    "NorMuon": dict(lr=0.02, ns_dtype=torch.float64),
    "SOAP": dict(precondition_frequency=1),
}


def make(name):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(LAYERS))).double()
    return model, getattr(co, name)(model.parameters(), compile=False, **OPTIONS[name])


def backward(model, step, ranks):
    seeds = (torch.Generator().manual_seed(2 * step + rank) for rank in ranks)
    data = torch.cat([torch.randn(8, 4, generator=seed).double() for seed in seeds])
    model.zero_grad()
    (model(data) - data).square().mean().backward()


def alone(name, ranks, steps=STEPS):
    model, opt = make(name)
    for step in range(steps):
        backward(model, step, ranks)
        opt.step()
    return gather(opt)


def counted(name, train):
    """The outcome, and how many matrices this rank has iterated on or decomposed."""
    owner, function = (torch.linalg, "qr") if name == "SOAP" else (newton_schulz, "on_matrix")
    with mock.patch.object(owner, function, wraps=getattr(owner, function)) as watched:
        result = train()
    return result, sum(len(call.args[0]) for call in watched.call_args_list)


def together(name, is_graphed=False):
    model, opt = make(name)
    ddp = DistributedDataParallel(model)
    step = co.graphed(lambda: opt.step(), warmup=2, rehearse=True) if is_graphed else opt.step

    def train():
        for number in range(14 if is_graphed else STEPS):
            backward(ddp, number, [dist.get_rank()])
            step()
        return gather(opt)

    return counted(name, train)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_rank_does_half_and_they_stay_identical(ranks, name):
    (first, count), (second, other) = ranks.run(together, name)
    expected, whole = counted(name, lambda: alone(name, [0, 1]))
    assert count == other == whole / 2 > 0
    assert_identical(first, second)
    assert_all_near(
        [{"weight": e["weight"]} for e in expected], [{"weight": e["weight"]} for e in first], 1e-6
    )


def test_a_graph_holds_the_exchange(ranks):
    (first, count), (second, _) = ranks.run(together, "Muon", True)
    assert count < 14 * LAYERS / 2
    assert_identical(first, second)
    assert_all_near(first, alone("Muon", [0, 1], 14), 1e-6)


def apart(way):
    """Ranks whose gradients or steps differ. Also how often a wait was given up for good."""
    (model, opt), rank = make("Muon"), dist.get_rank()
    ddp = None if way == "no DDP" else DistributedDataParallel(model)
    steps = STEPS - rank if way == "join" else STEPS
    if way == "ZeRO":
        opt = ZeroRedundancyOptimizer(model.parameters(), co.Muon, compile=False, **OPTIONS["Muon"])
    with (
        mock.patch.object(replicas, "PATIENCE", timedelta(milliseconds=100)),
        warnings.catch_warnings(record=True) as caught,
        ddp.join() if way == "join" else ddp.no_sync() if way == "no_sync" else nullcontext(),
    ):
        warnings.simplefilter("always")
        for step in range(steps):
            backward(model if way in ("no DDP", "bypassed") else ddp, step, [rank])
            if way != "one steps" or rank == 0:
                opt.step()
    weights = [{"weight": p.detach()} for p in model.parameters()]
    return weights, sum("does all matrix work itself" in str(w.message) for w in caught)


@pytest.mark.parametrize("way", ["no DDP", "no_sync", "bypassed"])
def test_ranks_with_models_of_their_own_step_them_alone(ranks, way):
    for rank, (weights, given_up) in enumerate(ranks.run(apart, way)):
        assert_all_near(alone("Muon", [rank]), weights, 1e-12)
        assert not given_up


@pytest.mark.parametrize(("way", "given_up"), [("join", [0, 0]), ("one steps", [1, 0])])
def test_a_rank_that_takes_no_step_hangs_nobody(ranks, way, given_up):
    assert [count for _, count in ranks.run(apart, way)] == given_up


def test_ranks_that_step_other_tensors_do_not_mix_them(ranks):
    for weights, _ in ranks.run(apart, "ZeRO"):
        assert_all_near(alone("Muon", [0, 1]), weights, 1e-6)
