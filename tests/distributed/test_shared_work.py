"""Ranks share matrix work when they are given a process group, and else do it alone."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from compiled_optim.rules import newton_schulz
from tests.distributed.common import assert_all_near, gather
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical

pytestmark = ON_RANKS
LAYERS, STEPS = 4, 4
OPTIONS = {
    "Muon": dict(lr=0.02, ns_dtype=torch.float64),
    "NorMuon": dict(lr=0.02, ns_dtype=torch.float64),
    "SOAP": dict(precondition_frequency=1),
    "Kron": dict(lr=0.02),
}
# For each, the function that does the costly part of its work on a batch.
COSTLY = {"SOAP": (torch.linalg, "qr"), "Kron": (torch.linalg, "solve_triangular")}


def make(name, **extras):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(LAYERS))).double()
    return model, getattr(co, name)(model.parameters(), compile=False, **OPTIONS[name], **extras)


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
    owner, function = COSTLY.get(name, (newton_schulz, "on_matrix"))
    with mock.patch.object(owner, function, wraps=getattr(owner, function)) as watched:
        result = train()
    return result, sum(len(call.args[0]) for call in watched.call_args_list)


def together(name, is_graphed=False):
    model, opt = make(name, process_group=dist.group.WORLD)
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


def with_unlike_threads(name, options):
    """A lone matrix, which is large enough for products and sums to be split among threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + 2 * dist.get_rank())
    try:
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(64, 1100))
        opt = getattr(co, name)([weight], compile=False, process_group=dist.group.WORLD, **options)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            opt.step()
        return gather(opt)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", dict(max_grad_norm=1.0)),
        ("SOAP", dict(max_precond_dim=64, normalize_grads=True)),
        ("Kron", dict(max_size_triangular=64)),
    ],
)
def test_replicas_with_unlike_thread_counts_stay_identical(ranks, name, options):
    assert_identical(*ranks.run(with_unlike_threads, name, options))


def without_a_group(way):
    model, opt = make("Muon")
    rank = dist.get_rank()
    ddp = DistributedDataParallel(model)
    backward(ddp, 0, [rank])
    if way == "ZeRO":
        opt = ZeroRedundancyOptimizer(model.parameters(), co.Muon, compile=False, **OPTIONS["Muon"])
    with ddp.no_sync() if way == "no_sync" else nullcontext():
        for step in range(STEPS):
            backward(model if way == "bypassed" else ddp, step, [rank])
            opt.step()
    return [{"weight": p.detach()} for p in model.parameters()]


@pytest.mark.parametrize("way", ["no_sync", "bypassed"])
def test_ranks_with_gradients_of_their_own_get_updates_of_their_own(ranks, way):
    for rank, weights in enumerate(ranks.run(without_a_group, way)):
        assert_all_near(alone("Muon", [rank]), weights, 1e-12)


@pytest.mark.parametrize("way", ["DDP", "ZeRO"])
def test_without_a_group_like_ranks_stay_identical(ranks, way):
    first, second = ranks.run(without_a_group, way)
    assert_identical(first, second)
    assert_all_near(alone("Muon", [0, 1]), first, 1e-6)


def created_and_copied():
    model, _ = make("Muon")
    opt = co.create("soap", model, compile=False, process_group=dist.group.WORLD)
    model, twin = copy.deepcopy((model, opt))
    backward(model, 0, [0])
    if dist.get_rank() == 0:
        twin.step()
    return "process_group" in opt.state_dict()["param_groups"][0], len(twin.state)


def test_the_group_is_in_no_checkpoint_and_no_copy(ranks):
    assert [*ranks.run(created_and_copied)] == [(False, LAYERS), (False, 0)]


def under_trainer(folder):
    """What Trainer's DDP makes of ranks with data of their own."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make("Muon")[0].float()

        def forward(self, data):
            return {"loss": self.layers(data).square().mean()}

    rank = str(dist.get_rank())
    launched = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # The group exists already, so nothing connects to this address.
    launched |= dict(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    try:
        with mock.patch.dict(os.environ, launched):
            options = dict(use_cpu=True, ddp_backend="gloo", save_strategy="no", report_to=[])
            arguments = TrainingArguments(folder, max_steps=2, disable_tqdm=True, **options)
            data = [{"data": row} for row in torch.arange(128.0).sin().view(32, 4)]
            trainer = Trainer(Model(), arguments, train_dataset=data)
            co.use_in_trainer(trainer, "kron", compile=False)
            _, count = counted("Kron", trainer.train)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return [p.detach() for p in trainer.model.parameters()], count


def test_trainer_names_the_group_of_its_ddp(ranks, tmp_path):
    pytest.importorskip("transformers")
    (first, count), (second, other) = ranks.run(under_trainer, str(tmp_path))
    assert count == other == 2 * 2 * LAYERS / 2  # two factors in each of two steps
    assert_identical(first, second)


def test_what_is_no_process_group_is_refused():
    with pytest.raises(TypeError, match="process_group must be a process group"):
        make("Muon", process_group=True)
