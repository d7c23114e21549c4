"""torch.distributed.checkpoint on two ranks, and from two ranks to one."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from tests.checkpoints.folders import load, save
from tests.distributed.common import WRAPPERS, assert_all_near, each, gather, make_model, train
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical

pytestmark = [*ON_RANKS, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def start(config, wrapper, dtype=torch.float64, wide=False, **extras):
    model = WRAPPERS[wrapper](make_model(dtype, wide))
    opt = config.build(config.groups(list(model.parameters())), **extras)
    # As a scheduler does. A checkpoint restores only the keys that the live groups have.
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return model, opt


def save_and_go_on(config, wrapper, path, **options):
    model, opt = start(config, wrapper, **options)
    train(config, model, opt, range(2), split=True)
    save(model, opt, path)
    saved = gather(opt)
    train(config, model, opt, range(2, 4), split=True)
    return saved, gather(opt)


def load_and_go_on(config, wrapper, path, **options):
    model, opt = start(config, wrapper, **options)
    load(model, opt, path)
    loaded = gather(opt)
    train(config, model, opt, range(2, 4), split=wrapper is not None)
    return loaded, gather(opt)


@each(["prodigy-growing", "schedule-free"])
def test_numbers_that_groups_hold_resume_under_fsdp(ranks, config, tmp_path):
    uninterrupted = ranks.run(save_and_go_on, config, "FSDP", tmp_path)
    assert_identical(ranks.run(load_and_go_on, config, "FSDP", tmp_path), uninterrupted)


@each(["adamw", "lamb", "sgdlars", "delta-adagrad", "rescale-adam", "muon", "asgd"])
def test_saved_under_fsdp_and_resumed_on_one_rank(ranks, config, tmp_path):
    wide = config.name == "lamb"
    (saved, final), _ = ranks.run(save_and_go_on, config, "FSDP", tmp_path, wide=wide)
    loaded, resumed = load_and_go_on(config, None, tmp_path, wide=wide)
    assert_identical(loaded, saved)
    assert_all_near(resumed, final, 1e-8)


@pytest.mark.parametrize("wrapper", ["FSDP", "DDP"])
@pytest.mark.parametrize("precision", ["stochastic", "master"])
@each(["lamb"])
def test_resumed_on_two_ranks_to_the_last_bit(ranks, config, wrapper, precision, tmp_path):
    options = dict(dtype=torch.bfloat16, precision=precision)
    uninterrupted = ranks.run(save_and_go_on, config, wrapper, tmp_path, **options)
    assert_identical(ranks.run(load_and_go_on, config, wrapper, tmp_path, **options), uninterrupted)


def through_a_full_state_dict(config):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model, opt = start(config, "FSDP")
    train(config, model, opt, range(2), split=True)
    weights, state = get_state_dict(model, opt, options=options)
    other, resumed = start(config, "FSDP")
    # Not set_state_dict, which leaves out the model on ranks whose dict is empty, and hangs.
    set_model_state_dict(other, weights, options=options)
    set_optimizer_state_dict(other, resumed, state, options=options)
    train(config, other, resumed, range(2, 4), split=True)
    model, opt = start(config, "FSDP")
    train(config, model, opt, range(4), split=True)
    return gather(resumed), gather(opt)


@each(["lamb"])
def test_a_full_state_dict_from_rank_0_is_sharded_again(ranks, config):
    for resumed, uninterrupted in ranks.run(through_a_full_state_dict, config):
        assert_identical(resumed, uninterrupted)
