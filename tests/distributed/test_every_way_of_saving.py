"""Every optimizer, at every width and precision, resumes by every way or is refused at the start.

An optimizer for each kind of state goes through each way, with one of the settings in turn. AdamW
gets all settings, and also the rarer forms of FSDP1. With --exhaustive every optimizer does.
"""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.checkpoints.folders import load, save
from tests.distributed.common import flatten, gather, shard_model, train
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical, params_of
from tests.table import MAIN, STATE_KINDS, select

pytestmark = [*ON_RANKS, pytest.mark.filterwarnings("ignore:torch.distributed is")]
SETTINGS = {
    "float32": (torch.float32, {}),
    "16-bits": (torch.float32, dict(state_bits=16)),
    "8-bits": (torch.float32, dict(state_bits=8)),
    "bf16": (torch.bfloat16, {}),
    "fp16-averaged": (torch.float16, dict(ema_decay=0.5)),
    "master-16-bits": (torch.bfloat16, dict(precision="master", state_bits=16)),
    "master24-8-bits": (torch.bfloat16, dict(precision="master24", state_bits=8)),
}
WRAPPERS = {
    None: lambda model: model,
    "FSDP2": shard_model,
    "FSDP1": flatten,
    "FSDP1-no-shard": lambda model: flatten(model, sharding_strategy=ShardingStrategy.NO_SHARD),
    "FSDP1-flat-parameters": lambda model: flatten(model, use_orig_params=False),
    "ZeRO": DistributedDataParallel,
}
RARE_WAYS = ["FSDP1-no-shard", "FSDP1-flat-parameters"]
WAYS = ["state_dict", "FSDP2", "to-one-rank", "from-one-rank", "FSDP1", *RARE_WAYS, "ZeRO"]
USUAL_CONFIGS = STATE_KINDS + select("muon", "soap")
REFUSED = "refused"


def runs_by_default(config, way, setting):
    if config.name == "adamw":
        return True
    if config not in USUAL_CONFIGS or way in RARE_WAYS:
        return False
    turn = (MAIN.index(config) + WAYS.index(way)) % len(SETTINGS)
    return setting == list(SETTINGS)[turn]


def cases():
    for config, way, setting in itertools.product(MAIN, WAYS, SETTINGS):
        # These step from the hooks of a backward pass, and their tests refuse every wrapper.
        if config.in_backward and way != "state_dict":
            continue
        marks = [] if runs_by_default(config, way, setting) else [pytest.mark.exhaustive]
        yield pytest.param(config, way, setting, id=f"{config.name}-{way}-{setting}", marks=marks)


def start(config, wrapper, setting, seed=0, **changes):
    """One matrix is large enough to be narrowed, also in halves. The others are not."""
    torch.manual_seed(seed)
    dtype, extras = SETTINGS[setting]
    layers = [nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 93), nn.Tanh(), nn.Linear(93, 1)]
    model = WRAPPERS[wrapper](nn.Sequential(*layers).to(dtype))
    params, extras = list(model.parameters()), extras | changes
    if "Muon" in config.optimizer:
        extras["ns_dtype"] = None  # torch's full state dict takes no dtype in a group
    if wrapper == "ZeRO" and "Muon" in config.optimizer:
        cls = getattr(co, config.optimizer)
        options = config.options | extras
        opt = ZeroRedundancyOptimizer(
            config.for_constructor(params),
            lambda groups, **_: cls(groups, compile=False, **options),
        )
    elif wrapper == "ZeRO":
        opt = ZeroRedundancyOptimizer(
            config.for_constructor(params), lambda groups, **_: config.build(groups, **extras)
        )
    else:
        opt = config.build(params, **extras)
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]
    return model, opt


def go_on(config, model, opt, steps=(3, 4)):
    if config.in_backward:
        for step in steps:
            opt.step(model(torch.full((2, 4), step).to(model[0].weight.dtype)).square().mean())
    else:
        train(config, model, opt, steps)
    opt.zero_grad()
    return gather(getattr(opt, "optim", opt))


def in_memory(wrapper, model, opt):
    """A function that loads what is saved now."""
    if wrapper is None:
        weights, state = through_file([model.state_dict(), opt.state_dict()])
    elif wrapper == "ZeRO":
        for rank in range(dist.get_world_size()):
            opt.consolidate_state_dict(to=rank)
            if rank == dist.get_rank():
                state = through_file(opt.state_dict())
        weights = copy.deepcopy(model.state_dict())
    else:
        options = dsd.StateDictOptions(full_state_dict=True)
        weights, state = copy.deepcopy(dsd.get_state_dict(model, opt, options=options))
        saved = dict(model_state_dict=weights, optim_state_dict=state, options=options)
        return lambda model, opt: dsd.set_state_dict(model, opt, **saved)
    return lambda model, opt: (model.load_state_dict(weights), opt.load_state_dict(state))


def resume_in_place(config, wrapper, setting, path):
    try:
        model, opt = start(config, wrapper, setting)
    except ValueError as error:
        assert "fully_shard" in str(error) or "needs matrices" in str(error)
        return REFUSED
    go_on(config, model, opt, (1, 2))
    other, resumed = start(config, wrapper, setting, seed=1)
    if wrapper == "FSDP2":
        save(model, opt, path)
        load(other, resumed, path)
    else:
        in_memory(wrapper, model, opt)(other, resumed)
    found, expected = go_on(config, other, resumed), go_on(config, model, opt)
    # FSDP1 gives a rank entries for the tensors of which it has no piece.
    found, expected = ([e for e in each if e["weight"].numel()] for each in (found, expected))
    if wrapper == "FSDP1-flat-parameters":  # the state of their padding is not saved
        found, expected = ([entry["weight"] for entry in each] for each in (found, expected))
    if wrapper == "FSDP1-no-shard" and setting.endswith("8-bits"):
        # Its codes are saved as values, and coded anew.
        weights = ([entry["weight"] for entry in each] for each in (found, expected))
        torch.testing.assert_close(*weights, rtol=0.01, atol=0.01)
    else:
        assert_identical(found, expected)


def at_full_width(config, opt):
    wide = config.build(params_of(opt), state_bits=32)
    wide.load_state_dict(opt.state_dict())
    return gather(wide)


def save_folder(config, wrapper, setting, path):
    model, opt = start(config, wrapper, setting)
    go_on(config, model, opt, (1, 2))
    save(model, opt, path)
    return at_full_width(config, opt)


def load_folder(config, wrapper, setting, path):
    """At 8 bits, unless it was saved so."""
    bits = None if SETTINGS[setting][1].get("state_bits") == 8 else 8
    model, opt = start(config, wrapper, setting, seed=1, state_bits=bits)
    load(model, opt, path, planner=co.LoadPlanner())
    loaded = at_full_width(config, opt)
    assert all(entry["weight"].isfinite().all() for entry in go_on(config, model, opt, [3]))
    return loaded


@pytest.mark.parametrize(("config", "way", "setting"), list(cases()))
def test_it_resumes_or_is_refused_before_it_trains(ranks, config, way, setting, tmp_path):
    if way == "state_dict":
        assert resume_in_place(config, None, setting, tmp_path) != REFUSED
    elif way in WRAPPERS:
        if REFUSED in ranks.run(resume_in_place, config, way, setting, tmp_path):
            assert way != "FSDP2" and (config.name == "adafactor" or not config.in_torch)
    else:
        if way == "to-one-rank":
            saved, _ = ranks.run(save_folder, config, "FSDP2", setting, tmp_path)
            loaded = load_folder(config, None, setting, tmp_path)
        else:
            saved = save_folder(config, None, setting, tmp_path)
            loaded, _ = ranks.run(load_folder, config, "FSDP2", setting, tmp_path)
        for found, expected in zip(loaded, saved, strict=True):
            assert found.keys() == expected.keys()
            for key, value in expected.items():
                error = (found[key].double() - value.double()).norm()
                assert error <= 0.04 * value.double().norm(), key
