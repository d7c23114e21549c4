"""A rule's noise is equal on replicas, and differs between shards."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import compiled_optim as co
from tests.compiler.noisy_rules import RULES, SHAPE
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical

pytestmark = ON_RANKS


def drawn(name, way):
    values = [torch.zeros(SHAPE) for _ in range(3)]
    if way == "sharded":
        mesh = init_device_mesh("cpu", (2,))
        values = [distribute_tensor(value, mesh, [Shard(0)]) for value in values]
    params = [*map(torch.nn.Parameter, values)]
    for p in params:
        p.grad = torch.zeros_like(p)
    group = dist.group.WORLD if way == "shared" else None
    opt = co.RuleOptimizer(params, RULES[name], {}, compile=False, process_group=group)
    opt.step()
    opt.step()
    return torch.stack([p.full_tensor() if way == "sharded" else p for p in params]).detach()


@pytest.mark.parametrize("way", ["replicated", "shared", "sharded"])
@pytest.mark.parametrize("name", ["normal", "normal in a function", "in a stack", "between steps"])
def test_ranks_draw_as_one_process_would(ranks, name, way):
    first, second = ranks.run(drawn, name, way)
    assert_identical(first, second)
    if (name, way) == ("normal", "sharded"):
        assert first.flatten(0, 1).flatten(1).corrcoef().triu(1).abs().max() < 0.07
    else:
        assert_identical(first, drawn(name, "replicated"))
