"""Distributed scripts written for torch's AdamW give the same weights with ours."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.common import (
    assert_all_near,
    gather,
    loss_on,
    make_model,
    shard_model,
    train,
    whole,
)
from tests.distributed.ranks import ON_RANKS
from tests.integrations.common import transfer
from tests.table import BY_NAME

pytestmark = ON_RANKS
ADAMW = BY_NAME["adamw"]


def fsdp_run(switch):
    model = shard_model(make_model())
    opt = ADAMW.build_torch(list(model.parameters()))
    train(ADAMW, model, opt, range(2), split=True)
    if switch == "convert":
        opt = co.convert(opt, compile=False)
    elif switch == "load":
        saved, opt = opt, ADAMW.build(list(model.parameters()))
        transfer([saved], [opt])
    train(ADAMW, model, opt, range(2, 4), split=True)
    return gather(opt)


@pytest.mark.parametrize("switch", ["convert", "load"])
def test_switching_in_the_middle_of_an_fsdp_run(ranks, switch):
    for ours, theirs in zip(ranks.run(fsdp_run, switch), ranks.run(fsdp_run, None), strict=True):
        assert_all_near(ours, theirs, 1e-10)


def zero_run(cls, bucket_view, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    model = DistributedDataParallel(make_model())
    opt = ZeroRedundancyOptimizer(
        model.parameters(), cls, parameters_as_bucket_view=bucket_view, lr=0.01, **options
    )
    train(ADAMW, model, opt, range(3), split=True)
    return [whole(param) for param in model.parameters()]


@pytest.mark.parametrize("bucket_view", [False, True], ids=["copies", "bucket-view"])
def test_zero_redundancy_optimizer(ranks, bucket_view):
    ours = ranks.run(zero_run, partial(co.AdamW, compile=False), bucket_view)
    torch.testing.assert_close(ours, ranks.run(zero_run, torch.optim.AdamW, bucket_view))


def test_zero_redundancy_optimizer_passes_compile_on(ranks):
    # It copies the constructor's keywords into every group.
    ours = ranks.run(zero_run, co.AdamW, False, compile=False)
    torch.testing.assert_close(ours, ranks.run(zero_run, torch.optim.AdamW, False))


def scaled_run(wrap, build, **extras):
    model = wrap(make_model(torch.float32))
    opt = getattr(ADAMW, build)(list(model.parameters()), **extras)
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    for step in range(3):
        opt.zero_grad()
        overflow = torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0
        scaler.scale(loss_on(model, step, split=True) * overflow).backward()
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 8
    return gather(opt)


@pytest.mark.parametrize("fused_unscale", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard_model], ids=["DDP", "FSDP"])
def test_grad_scaler_skips_on_all_ranks_when_one_overflows(ranks, wrap, fused_unscale):
    theirs, _ = ranks.run(scaled_run, wrap, "build_torch")
    for ours in ranks.run(scaled_run, wrap, "build", fused_unscale=fused_unscale):
        assert ours[0]["step"] == 2
        assert_all_near(ours, theirs, 1e-5)
