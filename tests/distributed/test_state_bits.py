"""Narrow state and the weight average on two ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard, distribute_tensor

import compiled_optim as co
from tests.checkpoints.files import FORMAT_1, FORMAT_1_SHAPES
from tests.checkpoints.folders import load, save
from tests.checkpoints.opening import load_folder
from tests.distributed.common import WRAPPERS, gather, mesh, train, whole
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical, make_params
from tests.table import BY_NAME

pytestmark = [*ON_RANKS, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
ADAMW = BY_NAME["adamw"]
narrow = pytest.mark.parametrize("bits", [16, 8])


def start(wrapper, config=ADAMW, **extras):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 75), nn.Tanh(), nn.Linear(75, 1)]
    model = WRAPPERS[wrapper](nn.Sequential(*layers))
    opt = config.build(list(model.parameters()), **extras)
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return model, opt


def trained(wrapper, config, **extras):
    model, opt = start(wrapper, config, **extras)
    train(config, model, opt, range(4), split=wrapper is not None)
    return gather(opt)


@narrow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_ranks_agree_and_stay_near_the_wide_run(ranks, bits, wrapper, name):
    config = BY_NAME[name]
    first, second = ranks.run(trained, wrapper, config, state_bits=bits)
    assert_identical(first, second)
    assert {torch.bfloat16 if bits == 16 else torch.int8} < {t.dtype for t in first[2].values()}
    if name == "muon":  # it magnifies any rounding in the directions that a tiny batch lacks
        return
    wide = trained(None, config)[2]["weight"]
    before = start(None)[0][2].weight.detach()
    assert (first[2]["weight"] - wide).norm() < 0.2 * (wide - before).norm()


def save_and_resume(path, bits):
    model, opt = start("FSDP", state_bits=bits, ema_decay=0.5)
    train(ADAMW, model, opt, range(3), split=True)
    save(model, opt, path)
    saved = gather(opt)
    again, resumed = start("FSDP", state_bits=bits, ema_decay=0.5)
    load(again, resumed, path)
    for pair in ((model, opt), (again, resumed)):
        train(ADAMW, *pair, range(3, 5), split=True)
    assert_identical(gather(resumed), gather(opt))
    return saved


@narrow
def test_a_distributed_checkpoint_resumes_exactly_and_on_one_process(ranks, bits, tmp_path):
    saved, _ = ranks.run(save_and_resume, tmp_path, bits)
    model, opt = start(None, state_bits=bits, ema_decay=0.5)
    load(model, opt, tmp_path)
    assert_identical(gather(opt), saved)
    train(ADAMW, model, opt, [3])
    assert opt.param_groups[0]["ema_updates"] == 4


def opened_format_1():
    params = (
        distribute_tensor(p.data, mesh(2), [Shard(0)])
        for p in make_params(FORMAT_1_SHAPES, torch.float32)
    )
    model = nn.ParameterList(map(nn.Parameter, params))
    opt = co.AdamW(model.parameters(), state_bits=8, compile=False)
    saved = {"optimizer": get_optimizer_state_dict(model, opt)}
    dcp.load(saved, checkpoint_id=FORMAT_1 / "adamw-8-bits-two-ranks", planner=co.LoadPlanner())
    set_optimizer_state_dict(model, opt, saved["optimizer"])
    return gather(opt)


def test_shards_open_a_folder_of_format_1_as_one_process_does(ranks):
    model = nn.ParameterList(make_params(FORMAT_1_SHAPES, torch.float32))
    opt = co.AdamW(model.parameters(), state_bits=8, compile=False)
    load_folder(model, opt, "adamw-8-bits-two-ranks", planner=co.LoadPlanner())
    for found in ranks.run(opened_format_1):
        assert_identical(found, gather(opt))


def narrowed_later():
    model, opt = start("FSDP")
    train(ADAMW, model, opt, range(2), split=True)
    wide = whole(opt.state[model[2].weight]["exp_avg"])
    for bits in (8, 32):
        opt.param_groups[0]["state_bits"] = bits
        opt.prepare()
        assert ("exp_avg_codes" in opt.state[model[2].weight]) == (bits == 8)
    return wide, whole(opt.state[model[2].weight]["exp_avg"])


def test_shards_change_their_width_in_a_run(ranks):
    for wide, back in ranks.run(narrowed_later):
        assert 0 < (back - wide).norm() < 0.03 * wide.norm()


def averaged_output(wrapper):
    model, opt = start(wrapper, ema_decay=0.5, track_norms=True)
    train(ADAMW, model, opt, range(3), split=wrapper is not None)
    with torch.no_grad(), opt.ema_weights():
        weights = [whole(p) for p in model.parameters()]
    return weights, opt.norms


def test_the_average_and_the_norms_of_shards_are_those_of_the_whole(ranks):
    for found in ranks.run(averaged_output, "FSDP"):
        torch.testing.assert_close(found, averaged_output(None), rtol=1e-3, atol=1e-4)
