"""Muon on shards: whole matrices, each on one rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from compiled_optim.rules import newton_schulz
from tests.distributed.common import assert_all_near, gather, make_model, shard_model, train
from tests.distributed.ranks import one_worker
from tests.distributed.test_dtensor import COLUMNS, COPIES, ROWS, give_grads, place
from tests.support import make_grads
from tests.table import BY_NAME

pytestmark = one_worker
MUON = BY_NAME["muon"]


def fsdp_beside_one_process(compile):
    found = []
    for model in (shard_model(make_model()), make_model()):
        opt = MUON.build(list(model.parameters()), compile, max_grad_norm=0.5)
        train(MUON, model, opt, range(4), split=not found)
        assert opt.compiled == compile
        found.append(gather(opt))
    return found


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_fsdp_equals_the_unsharded_run(ranks, compile):
    for sharded, whole in ranks.run(fsdp_beside_one_process, compile):
        assert_all_near(sharded, whole, 1e-9)


def counted_step(mesh_shape, tensors, missing=()):
    """Both results, the matrices that this rank orthogonalised, and its collectives."""
    originals, params = place(mesh_shape, tensors)
    whole, grads = MUON.build(originals), make_grads(originals, 0, missing)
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


def step_adafactor_on_shards():
    _, params = place((2,), [((5, 3), ROWS)])
    give_grads(params, [torch.ones(5, 3, dtype=torch.float64)])
    with pytest.raises(ValueError, match=r"Shard\(dim=0\).*columns"):
        BY_NAME["adafactor"].build(params).step()
    return True


def test_a_rule_with_columns_refuses_shards_by_name(ranks):
    assert all(ranks.run(step_adafactor_on_shards))
