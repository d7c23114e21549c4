"""Real models under DDP and FSDP2, beside the float64 loop on the whole batch in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.common import (
    assert_all_near,
    each,
    gather,
    loss_on,
    make_model,
    mesh,
    shard_model,
    train,
)
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical, assert_ran_compiled
from tests.table import BY_NAME, MAIN, STEP_KINDS

pytestmark = ON_RANKS
# DDP rebuilds its buckets after the first step.
STEPS = range(3)
bucket_views = pytest.mark.parametrize("bucket_view", [False, True], ids=["copies", "bucket-view"])


def comparable(configs):
    """This model leaves SOAP's factors short of full rank, where eigenvectors are arbitrary."""
    return [config for config in configs if not config.in_backward and config.name != "soap"]


def in_one_process(config, wide=False, **extras):
    model = make_model(wide=wide)
    opt = config.build_oracle(config.groups(list(model.parameters())), **extras)
    train(config, model, opt, STEPS)
    return gather(opt)


def train_rank(config, model, compile=False, set_to_none=True, **extras):
    opt = config.build(config.groups(list(model.parameters())), compile, **extras)
    train(config, model, opt, STEPS, split=True, set_to_none=set_to_none)
    assert opt.compiled == compile
    if compile:
        assert_ran_compiled(opt)
    return gather(opt)


def under_ddp(config, bucket_view, dtype=torch.float64, wide=False, **options):
    model = DistributedDataParallel(make_model(dtype, wide), gradient_as_bucket_view=bucket_view)
    # Nothing may depend on torch's own generator, which scripts seed by rank.
    torch.manual_seed(dist.get_rank())
    return train_rank(config, model, **options)


def under_fsdp(config, mesh_shape=(2,), dtype=torch.float64, wide=False, **options):
    return train_rank(config, shard_model(make_model(dtype, wide), mesh_shape), **options)


@bucket_views
@each([*comparable(STEP_KINDS), "kron"], exhaustive=comparable(MAIN))
def test_ddp_ranks_are_identical_and_match_one_process(ranks, config, bucket_view):
    first, second = ranks.run(under_ddp, config, bucket_view)
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config), 1e-8)


@each(["lamb"])
def test_ddp_with_clipping_and_gradients_that_stay_in_their_buckets(ranks, config):
    first, second = ranks.run(
        under_ddp, config, True, wide=True, set_to_none=False, max_grad_norm=0.1
    )
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config, wide=True, max_grad_norm=0.1), 1e-8)


@bucket_views
@each(["lamb"])
def test_ddp_compiled(ranks, config, bucket_view):
    first, second = ranks.run(
        under_ddp, config, bucket_view, torch.float32, wide=True, compile=True
    )
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config, wide=True), 1e-3)


@each(["adamw"])
def test_stochastic_rounding_is_equal_across_ddp_ranks(ranks, config):
    options = dict(dtype=torch.bfloat16, precision="stochastic")
    first, second = ranks.run(under_ddp, config, True, **options)
    assert_identical(first, second)
    reseeded, _ = ranks.run(under_ddp, config, True, seed=1, **options)
    assert not torch.equal(first[0]["weight"], reseeded[0]["weight"])


@each([*comparable(MAIN), "prodigy-growing"])
def test_fsdp_matches_one_process(ranks, config):
    wide = config.name in ("adamw", "sgdlars")
    first, second = ranks.run(under_fsdp, config, wide=wide)
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config, wide=wide), 1e-8)


def evaluated(config, sharded):
    model = shard_model(make_model()) if sharded else make_model()
    opt = config.build(list(model.parameters()), skip_nonfinite=True)
    train(config, model, opt, STEPS, split=sharded)
    opt.eval()
    return gather(opt)


@each(["schedule-free"])
def test_fsdp_shards_change_to_eval_mode(ranks, config):
    first, _ = ranks.run(evaluated, config, True)
    assert_all_near(first, evaluated(config, False), 1e-8)


@pytest.mark.parametrize("mesh_shape", [(2,), (2, 1), (1, 2)], ids=str)
@each(["lamb"])
def test_fsdp_clips_by_the_whole_norm_on_any_mesh(ranks, config, mesh_shape):
    first, second = ranks.run(under_fsdp, config, mesh_shape, max_grad_norm=0.1)
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config, max_grad_norm=0.1), 1e-8)


@each(["lamb"])
def test_fsdp_compiled(ranks, config):
    first, second = ranks.run(under_fsdp, config, dtype=torch.float32, wide=True, compile=True)
    assert_identical(first, second)
    assert_all_near(first, in_one_process(config, wide=True), 1e-3)


def losses_under_mixed_precision_fsdp(library):
    config = BY_NAME["sgd"]
    model = make_model(torch.float32)
    fully_shard(model, mesh=mesh(2), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    opt = getattr(config, library)(list(model.parameters()), lr=0.02)
    losses = []
    for _ in STEPS:
        opt.zero_grad()
        losses.append(loss_on(model, 0, split=True))
        losses[-1].backward()
        opt.step()
    return torch.stack(losses).detach()


def test_fsdp_mixed_precision_sees_the_new_weights(ranks):
    ours = ranks.run(losses_under_mixed_precision_fsdp, "build")
    theirs = ranks.run(losses_under_mixed_precision_fsdp, "build_torch")
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-3)
    assert sum(ours)[-1] < 0.9 * sum(ours)[0]
