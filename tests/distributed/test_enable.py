"""`enable` under FSDP2, where checkpoints go through torch.distributed.checkpoint."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.checkpoints.folders import load, save
from tests.distributed.common import gather, shard_model, train
from tests.distributed.ranks import ON_RANKS
from tests.integrations.switching import steps_taken
from tests.table import BY_NAME

pytestmark = ON_RANKS
ADAMW = BY_NAME["adamw"]


def start(options):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 150), nn.Tanh(), nn.Linear(150, 1)]
    model = shard_model(nn.Sequential(*layers))
    with nullcontext() if options is None else co.enable(compile=False, **options):
        opt = torch.optim.AdamW([{"params": model.parameters(), "initial_lr": 0.01}], lr=0.01)
    return model, opt


def resume(path, saver, loader):
    (model, opt), (again, resumed) = start(saver), start(loader)
    train(ADAMW, model, opt, range(3), split=True)
    save(model, opt, path)
    load(again, resumed, path)
    before = gather(opt)[2]["weight"]
    for pair in ((model, opt), (again, resumed)):
        train(ADAMW, *pair, [3], split=True)
    assert [steps_taken(o) > 0 for o in (opt, resumed)] == [o is not None for o in (saver, loader)]
    return [gather(o)[2]["weight"] - before for o in (opt, resumed)]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), ({"state_bits": 8}, 0.05)], ids=str)
def test_sharded_checkpoints_cross_both_ways(ranks, tmp_path, options, tolerance):
    for name, pair in {"ours": (options, None), "torchs": (None, options)}.items():
        (expected, found), _ = ranks.run(resume, tmp_path / name, *pair)
        assert (found - expected).norm() < tolerance * expected.norm()
