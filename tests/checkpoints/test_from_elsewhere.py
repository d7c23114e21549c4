"""Checkpoints of torch.optim, and of the research code that this package replaces."""

import pytest
import torch

from tests.checkpoints.files import through_file
from tests.engine.models import mixed_params
from tests.support import Pair, assert_matches, clone_params, make_params, params_of, run_steps
from tests.table import BY_NAME, IN_TORCH, over


@over(IN_TORCH)
@pytest.mark.parametrize("to_torch", [True, False], ids=["to-torch", "from-torch"])
def test_checkpoints_cross_with_torch(config, device, to_torch):
    builds = [config.build, config.build_torch]
    first, second = builds if to_torch else builds[::-1]
    params = mixed_params(device)
    others = clone_params(params)
    source = first(config.groups(params))
    target = second(config.groups(others), lr=7.0)
    run_steps(config, source, params, [0])
    for p, q in zip(params, others, strict=True):
        q.data.copy_(p)
    target.load_state_dict(through_file(source.state_dict(), "cpu"))
    run_steps(config, source, params, range(1, 4))
    run_steps(config, target, others, range(1, 4))
    # torch's SparseAdam counts in integers. Given our count, it corrects its bias in float32.
    tolerance = 1e-6 if to_torch and config.optimizer == "SparseAdam" else None
    assert_matches(target, source, tolerance)
    assert_matches(source, target, tolerance)


@over(IN_TORCH)
def test_state_dict_has_the_form_of_torch(config):
    forms = []
    for build in (config.build, config.build_torch):
        params = make_params(dtype=torch.float32)
        opt = build([(f"layer{n}", p) for n, p in enumerate(params)])
        run_steps(config, opt, params, [0])
        forms.append(opt.state_dict())
    ours, theirs = forms
    assert ours.keys() == theirs.keys()
    assert ours["param_groups"][0].items() >= theirs["param_groups"][0].items()
    ours = through_file(ours)
    for entry in ours["state"].values():
        # Rates, which torch keeps in float32.
        entry.update(
            {key: entry[key].float() for key in ("mu_product", "eta", "mu") if key in entry}
        )
        if config.optimizer == "SparseAdam":
            entry["step"] = int(entry["step"])
    torch.testing.assert_close(ours["state"], theirs["state"])


@over(["adamw", "lion", "lamb"])
@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        ("native", None, "stochastic"),  # as the first release wrote its default
        ("native", "master", "master"),
        ("master", "native", "native"),
        ("master", "stochastic", "stochastic"),
        ("master", None, "master"),
    ],
)
def test_a_load_keeps_the_constructors_precision(config, saved, given, expected):
    params = [torch.nn.Parameter(torch.ones(512, dtype=torch.bfloat16))]
    grads = [torch.ones(512)]
    options = dict(lr=1e-4, weight_decay=0)
    source = config.build(params, precision=saved, **options)
    config.step(source, params, grads)
    checkpoint = through_file(source.state_dict())
    checkpoint["param_groups"][0]["precision"] = saved
    opt = config.build(params, precision=given, **options)
    opt.load_state_dict(checkpoint)
    for _ in range(10):
        config.step(opt, params, grads)
    assert ("master_weight" in opt.state[params[0]]) == (expected == "master")
    assert (len(params[0].unique()) > 1) == (expected == "stochastic")


@over(["adamw"])
@pytest.mark.parametrize("precision", ["stochastic", "master"])
def test_a_torch_checkpoint_keeps_the_precision_asked_for(config, device, precision):
    params = make_params(dtype=torch.bfloat16, device=device)
    theirs = config.build_torch(params)
    run_steps(config, theirs, params, range(2))
    ours = config.build(clone_params(params), precision=precision)
    ours.load_state_dict(through_file(theirs.state_dict()))
    for opt in (ours, theirs):
        run_steps(config, opt, params_of(opt), [3])
    assert ours.param_groups[0]["precision"] == precision
    assert_matches(ours, theirs)


# For each original: the keys of its groups, and the state that it keeps as Python numbers.
ORIGINALS = {
    "sparse-lamb": ("lr betas eps weight_decay sparse", "step trust_ratio"),
    "delta-adagrad": (
        "lr lr_decay eps weight_decay initial_accumulator_value foreach maximize differentiable",
        "step",
    ),
    "rescale-adam": (
        "lr betas eps amsgrad min_scale grad_clip",
        "alpha init_norm step cons_step exp_avg exp_avg_sq cons_exp_avg",
    ),
}


def as_original(name, state_dict):
    options, numbers = (keys.split() for keys in ORIGINALS[name])

    kept = [key for key in ("params", "initial_lr") if key in state_dict["param_groups"][0]]

    def plain(value):
        return int(value) if value == value.round() else value.item()

    return {
        "param_groups": [
            {key: group[key] for key in (*options, *kept)} for group in state_dict["param_groups"]
        ],
        "state": {
            number: {key: plain(value) if key in numbers else value for key, value in entry.items()}
            for number, entry in state_dict["state"].items()
        },
    }


@over(ORIGINALS)
@pytest.mark.parametrize("prepared", [False, True])
def test_checkpoints_of_the_original_code(config, device, prepared):
    pair = Pair(config, mixed_params(device), groups=config.groups)
    pair.run(range(2))
    # DeltaAdaGrad's original saves no previous loss, which is the same as one of 0.
    pair.step([None] * len(pair.params), loss=0.0)
    saved = through_file(as_original(config.name, pair.ours.state_dict()))
    pair.ours = config.build(config.groups(pair.params))
    if prepared:
        pair.ours.prepare()
    pair.ours.load_state_dict(saved)
    pair.run(range(2, 5))


def test_options_that_the_original_does_not_save_stay_as_constructed():
    config = BY_NAME["sparse-lamb"]
    params = make_params()
    saved = as_original(config.name, config.build(params).state_dict())
    options = {"clamp_value": 3, "adam": True, "debias": True, "idle_rows": "freeze"}
    opt = config.build(params, **options)
    opt.load_state_dict(saved)
    assert opt.param_groups[0].items() >= options.items()
