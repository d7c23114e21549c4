"""Muon on shards: whole matrices, each on one rank."""

from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from compiled_optim.rules import newton_schulz
from tests.distributed.common import assert_all_near, gather, make_model, shard_model, train
from tests.distributed.placements import COLUMNS, COPIES, ROWS, give_grads, place
from tests.distributed.ranks import ON_RANKS, Ranks
from tests.support import both_modes, make_grads
from tests.table import BY_NAME

pytestmark = ON_RANKS
MUON = BY_NAME["muon"]


def fsdp_beside_one_process(compile):
    found = []
    for model in (shard_model(make_model()), make_model()):
        opt = MUON.build(list(model.parameters()), compile, max_grad_norm=0.5)
        train(MUON, model, opt, range(4), split=not found)
        assert opt.compiled == compile
        found.append(gather(opt))
    return found


@both_modes
def test_fsdp_equals_the_unsharded_run(ranks, compile):
    for sharded, whole in ranks.run(fsdp_beside_one_process, compile):
        assert_all_near(sharded, whole, 1e-9)


def counted_step(mesh_shape, tensors, missing=()):
    """Both results, the matrices that this rank orthogonalised, and its collectives."""
    originals, params = place(mesh_shape, tensors)
    whole = MUON.build(originals)
    grads = make_grads(originals, 0, missing)
    MUON.step(whole, originals, grads)
    with (
        mock.patch.object(newton_schulz, "on_matrix", wraps=newton_schulz.on_matrix) as iteration,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        opt = MUON.build(params)
        give_grads(params, grads)
        opt.step()
    count = sum(len(call.args[0]) for call in iteration.call_args_list)
    return gather(opt), gather(whole), count, exchange.call_count


@pytest.mark.parametrize(
    ("mesh_shape", "tensors", "matrices"),
    [
        ((2,), [((5, 3), ROWS), ((1, 4), ROWS), ((3, 2, 2, 2), ROWS), ((5, 3), ROWS)], 4),
        ((2,), [((4, 5), COLUMNS), ((4, 5), ROWS), ((3, 2, 2, 2), [Shard(2)])], 3),
        ((2,), [((3, 4, 5), ROWS), ((1, 4, 5), ROWS), ((2, 5, 3), COLUMNS)], 6),
        ((1, 2), [((5, 3), COPIES + ROWS)] * 3, 3),
    ],
    ids=["rows", "columns", "stacks", "two-dimensional-mesh"],
)
def test_each_matrix_is_orthogonalised_once(ranks, mesh_shape, tensors, matrices):
    results = ranks.run(counted_step, mesh_shape, tensors)
    for sharded, whole, _, _ in results:
        assert_all_near(sharded, whole, 1e-10)
    assert sum(count for _, _, count, _ in results) == matrices


@pytest.mark.parametrize("depth", [2, 12])
def test_collectives_depend_on_the_shapes_and_ranks_share_the_work(ranks, depth):
    tensors = [((5, 3), ROWS), ((4, 7), ROWS)] * depth + [((5, 3), ROWS)]
    for sharded, whole, count, collectives in ranks.run(counted_step, (2,), tensors, [2]):
        assert_all_near(sharded, whole, 1e-10)
        assert (count, collectives) == (depth, 4)


def on_shards_and_whole(config, mesh_shape, tensors, steps=4, **options):
    originals, params = place(mesh_shape, tensors)
    whole, opt = (config.build(each, **options) for each in (originals, params))
    for step in range(steps):
        grads = make_grads(originals, step)
        config.step(whole, originals, grads)
        give_grads(params, grads)
        opt.step()
    return gather(opt), gather(whole)


@pytest.mark.parametrize("name", ["normuon", "soap"])
def test_matrix_state_does_not_depend_on_the_ranks(ranks, name):
    tensors = [((5, 3), ROWS), ((3, 7), COLUMNS), ((1, 3), ROWS), ((3, 4, 3), ROWS)] * 2
    for sharded, whole in ranks.run(on_shards_and_whole, BY_NAME[name], (2,), tensors):
        assert_all_near(sharded, whole, 1e-9)


def on_four_ranks():
    """Both dimensions of the mesh shard; the last tensors as FSDP2 shards tensor-parallel ones."""
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    tensors = [((5, 3), ROWS + COLUMNS), ((6, 3), ROWS + ROWS), ((3, 4, 3), ROWS + COLUMNS)] * 5
    tensors += [((8, 3), strided)] * 2
    found = [on_shards_and_whole(BY_NAME[name], (2, 2), tensors) for name in ("muon", "normuon")]
    # Two ranks have no row of the first.
    columns = [((2, 5), ROWS), ((7, 3), ROWS), ((2, 5), ROWS)]
    return [*found, on_shards_and_whole(BY_NAME["adafactor"], (4,), columns)]


def test_a_mesh_with_two_sharded_dimensions_and_empty_shards(tmp_path):
    four = Ranks(tmp_path, world=4)
    try:
        results = four.run(on_four_ranks)
    finally:
        four.stop()
    for sharded, whole in (pair for own in results for pair in own):
        assert_all_near(sharded, whole, 1e-9)
