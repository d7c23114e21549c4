"""A damaged checkpoint, or that of another algorithm, is refused before anything is written."""

import copy

import lion_pytorch
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch.utils._pytree import tree_map_only

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.engine.models import refused
from tests.support import Pair, make_grads, make_params, params_of, run_steps, set_grads
from tests.table import BY_NAME, MAIN, STATE_KINDS, over


def entry(**values):
    return lambda saved: saved["state"][5].update(values)


def group(**values):
    return lambda saved: saved["param_groups"][-1].update(values)


class Unreadable(torch.Tensor):
    """Like quantized state that supports only its own package's operations."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.copy_, torch.Tensor.to):
            raise NotImplementedError(func)
        return super().__torch_function__(func, types, args, kwargs)


DAMAGE = {
    "'exp_avg_sq'.* Unreadable": entry(exp_avg_sq=torch.ones(5, 3).as_subclass(Unreadable)),
    "'exp_avg'.* dtype torch.uint8": entry(exp_avg=torch.ones(5, 3, dtype=torch.uint8)),
    "'slow'.* meta tensor": entry(slow=torch.ones(3, device="meta")),
    "none of this optimizer's keys": lambda saved: saved["state"].update({5: {"m": torch.ones(1)}}),
    "is a list, not a dict": lambda saved: saved["state"].update({5: [torch.ones(1)]}),
    r"state for \['5'\]": lambda saved: saved["state"].update({"5": saved["state"].pop(5)}),
    "not a list of dicts": lambda saved: saved.update(param_groups=None),
    "lr must be a number": group(lr=None),
    r"'exp_avg' for parameter 2 of group 1 has shape \(3, 5\)": entry(exp_avg=torch.ones(3, 5)),
    "'exp_avg'.* must be a tensor": entry(exp_avg=0.0),
    "'step'.* must be one number": entry(step=torch.ones(2)),
    "'exp_avg'.* meta tensor": entry(exp_avg=torch.ones(5, 3, device="meta")),
    "no 'exp_avg_sq'": lambda saved: saved["state"][5].pop("exp_avg_sq"),
    r"state for \[9\]": lambda saved: saved["state"].update({9: {}}),
    "1 parameter groups": lambda saved: saved["param_groups"].pop(),
    "group 1 has 2 parameters": group(params=[3, 4]),
    "no 'betas'": lambda saved: saved["param_groups"][1].pop("betas"),
    "no 'params'": lambda saved: saved["param_groups"][1].pop("params"),
    "no 'state'": lambda saved: saved.pop("state"),
    "lr must be": group(lr=float("nan")),
    "format_version 1000.*upgrade": group(format_version=1000),
}


@over(["adamw", "lars-adamw"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(config, device, message):
    params = make_params([(5, 3)] * 6, device=device)
    pair = Pair(config, params, groups=config.groups)
    pair.run([1])
    saved = through_file(pair.ours.state_dict())
    DAMAGE[message](saved)
    pair.run([3])
    options = pair.ours.state_dict()["param_groups"]
    with refused(pair.ours, ValueError, f"cannot load this checkpoint: .*{message}"):
        pair.ours.load_state_dict(saved)
    assert pair.ours.state_dict()["param_groups"] == options
    pair.run([2])


def stepped(build, params):
    opt = build(params)
    getattr(opt, "train", lambda: None)()
    set_grads(params, make_grads(params, 0))
    opt.step()
    return opt


# Configurations that keep the same state for the same update, but for a flag or a wrapper.
FAMILIES = [
    {"adam", "adamw", "lars-adamw", "radam", "nadam", "sparse-adam"},
    {"sgd", "sgdlars", "agc-sgd"},
    {"lamb", "sparse-lamb"},
    {"adagrad", "delta-adagrad"},
]


@pytest.fixture(scope="module")
def checkpoints():
    saved = {}
    for config in MAIN:
        params = make_params([(4, 3)])
        opt = config.build(params)
        run_steps(config, opt, params, [1])
        saved[config.name] = through_file(opt.state_dict())
    return saved


@pytest.mark.parametrize("config", MAIN, ids=lambda config: config.name)
def test_the_checkpoint_of_every_other_algorithm_is_refused(config, checkpoints):
    params = make_params([(4, 3)])
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    options = opt.state_dict()["param_groups"]
    family = next((names for names in FAMILIES if config.name in names), {config.name})
    for name in sorted(checkpoints.keys() - family):
        with refused(opt, ValueError, "cannot load this checkpoint"):
            opt.load_state_dict(checkpoints[name])
            pytest.fail(f"it took the checkpoint of {name}")
    assert opt.state_dict()["param_groups"] == options


def transformers_adafactor(params):
    from transformers.optimization import Adafactor

    return Adafactor(params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (prodigyopt.Prodigy, co.AdamW, "seems to be from Prodigy"),
        (pytorch_optimizer.Lamb, co.AdamW, "seems to be from Lamb"),
        (lion_pytorch.Lion, co.AdamW, "seems to be from Lion"),
        (torch.optim.AdamW, co.Lion, "seems to be from Adam"),
        (torch.optim.RAdam, co.Lamb, "seems to be from Adam"),
        (transformers_adafactor, co.Adafactor, "seems to be from .*transformers"),
        (pytorch_optimizer.SignSGD, co.Muon, "seems to be from .*pytorch_optimizer"),
        (pytorch_optimizer.FOCUS, co.Lion, "state and options of another algorithm"),
        # The same algorithms, whose counts these keep under other names.
        (pytorch_optimizer.Prodigy, co.Prodigy, "has no '"),
        (pytorch_optimizer.ScheduleFreeAdamW, co.AdamWScheduleFree, "has no '"),
        (lambda p: lion_pytorch.Lion([{"params": p, "maximize": True}]), co.Lion, "maximize=True"),
    ],
)
def test_another_packages_checkpoint_is_refused_with_what_it_seems_to_be(source, target, message):
    saved = stepped(source, make_params([(4, 3)], torch.float32)).state_dict()
    opt = target(make_params([(4, 3)], torch.float32), compile=False)
    with refused(opt, ValueError, f"checkpoint.*{message}"):
        opt.load_state_dict(saved)


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ({"step": 20, "__bnb_optimizer_quant_state__": {"state1": torch.ones(4)}}, "bitsandbytes"),
        ({"momentum": torch.ones(4)}, r"keys \['momentum'\]"),
        ({"step": 20}, r"keys \['step'\]"),
    ],
)
def test_state_with_none_of_the_optimizers_keys_is_refused(kept, message):
    opt = co.Lion(make_params([(4,)]), compile=False)
    with refused(opt, ValueError, f"none of this optimizer's keys.*{message}"):
        opt.load_state_dict(opt.state_dict() | {"state": {0: kept}})


@pytest.mark.parametrize(
    ("name", "key"), [("schedule-free", "k"), ("prodigy", "d"), ("adalite", "steps_taken")]
)
def test_state_without_its_groups_count_is_refused(name, key, checkpoints):
    saved = copy.deepcopy(checkpoints[name])
    opt = BY_NAME[name].build(make_params([(4, 3)]))
    del saved["param_groups"][0][key]
    with refused(opt, ValueError, f"has state, but its group 0 has no '{key}'"):
        opt.load_state_dict(saved)
    opt.load_state_dict(saved | {"state": {}})


@over(STATE_KINDS, exhaustive=MAIN)
@pytest.mark.parametrize("has_stepped", [True, False], ids=["trained", "new"])
def test_its_own_checkpoint_loads_whatever_else_it_has(config, has_stepped):
    opt, resumed, reference = (config.build(make_params([(4, 3)])) for _ in range(3))
    run_steps(config, opt, params_of(opt), [1] * has_stepped)
    run_steps(config, reference, params_of(reference), [1])
    own = reference.state[params_of(reference)[0]]
    keys = {"z", "sum", "exp_avg_norm", "exp_avg_sq", "state1"} - own.keys()
    opt.state[params_of(opt)[0]].update({key: torch.full((2,), 7.0) for key in keys})
    opt.param_groups[0].update(final_lr=0.1, tag="mine")
    resumed.load_state_dict(through_file(opt.state_dict()))
    run_steps(config, resumed, params_of(resumed), [3])
    assert all(resumed.state[params_of(resumed)[0]][key].tolist() == [7, 7] for key in keys)


def test_schedule_frees_wrapper_resumes():
    def run(build):
        (param,) = make_params([(6,)])
        saved = None
        for _ in range(2):
            opt = schedulefree.ScheduleFreeWrapper(build([param]))
            if saved:
                opt.load_state_dict(saved)
            opt.train()
            for step in range(3):
                set_grads([param], make_grads([param], step))
                opt.step()
            opt.eval()
            saved = copy.deepcopy(opt.state_dict())
        return param

    ours = run(lambda params: co.SGD(params, lr=0.1, compile=False))
    torch.testing.assert_close(ours, run(lambda params: torch.optim.SGD(params, lr=0.1)))


def test_a_models_state_dict_is_told_apart():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="seems to be a model's"):
        co.AdamW(model.parameters(), compile=False).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("source", "target"),
    [("Adam", "AdamW"), ("AdamW", "RAdam"), ("RAdam", "Adam"), ("NAdam", "AdamW")],
)
def test_what_torchs_classes_exchange_still_loads(source, target):
    saved = stepped(getattr(torch.optim, source), make_params()).state_dict()
    runs = make_params(), make_params()
    theirs = getattr(torch.optim, target)(runs[0])
    ours = getattr(co, target)(runs[1], compile=False)
    for opt, params in zip((theirs, ours), runs, strict=True):
        opt.load_state_dict(copy.deepcopy(saved))
        set_grads(params, make_grads(params, 1))
        opt.step()
    torch.testing.assert_close(*runs)


def test_a_subclass_that_gives_its_values_loads_as_plain_state(checkpoints):
    class Tagged(torch.Tensor):
        pass

    (param,) = params = make_params([(4, 3)])
    opt = co.AdamW(params, compile=False)
    saved = checkpoints["adamw"]
    opt.load_state_dict(tree_map_only(torch.Tensor, lambda t: t.as_subclass(Tagged), saved))
    assert type(opt.state[param]["exp_avg"]) is torch.Tensor
    torch.testing.assert_close(opt.state[param], saved["state"][0])
