"""Each class against the package that it replaces, with the options that the table leaves out."""

import inspect
from functools import partial
from typing import NamedTuple

import lion_pytorch
import prodigyopt
import pytest
import schedulefree
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.optimizers.references import from_timm, start, train
from tests.support import assert_matches, assert_near, params_of

PACKAGES = {
    "Lion": lion_pytorch.Lion,
    "AdamWScheduleFree": schedulefree.AdamWScheduleFree,
    "Prodigy": prodigyopt.Prodigy,
}


class Case(NamedTuple):
    name: str
    options: dict
    second_group: dict = {}  # noqa: RUF012

    def build(self, params, ours):
        theirs = PACKAGES.get(self.name) or getattr(torch.optim, self.name)
        cls = partial(getattr(co, self.name), compile=False) if ours else theirs
        groups = [{"params": params[::2]}, {"params": params[1::2], **self.second_group}]
        opt = cls(groups, **self.options)
        getattr(opt, "train", lambda: None)()
        return opt


_DECAY = dict(lr=0.01, weight_decay=0.1)
_DECOUPLED = _DECAY | dict(decoupled_weight_decay=True, maximize=True, betas=(0.5, 0.9))
_PRODIGY = dict(d0=1e-3, weight_decay=0.1)
CASES = {
    **{name: Case(name, {}) for name in ("RMSprop", "ASGD", "Rprop", "Adadelta", *PACKAGES)},
    "rmsprop-centered": Case("RMSprop", _DECAY | dict(centered=True, maximize=True)),
    "rmsprop-momentum": Case("RMSprop", dict(momentum=0.9), dict(momentum=0)),
    "radam-decoupled": Case("RAdam", _DECOUPLED, dict(betas=(0.0, 0.5))),
    "nadam-decoupled": Case("NAdam", _DECOUPLED, dict(momentum_decay=0)),
    "adamax-maximize": Case("Adamax", _DECAY | dict(maximize=True), dict(betas=(0.0, 0.0))),
    "adadelta-limits": Case("Adadelta", dict(rho=1, maximize=True), dict(rho=0)),
    "asgd-maximize": Case("ASGD", _DECAY | dict(t0=-2, maximize=True), dict(alpha=-0.5)),
    "rprop-maximize": Case("Rprop", dict(maximize=True, step_sizes=(0, 0.011))),
    "lion-decoupled": Case("Lion", _DECAY | dict(decoupled_weight_decay=True), dict(lr=0.003)),
    "lion-limits": Case("Lion", dict(betas=(0.0, 1.0), weight_decay=-0.1)),
    "schedule-free-warmup": Case(
        "AdamWScheduleFree",
        _DECAY | dict(warmup_steps=4, r=1.0),
        dict(betas=(1.0, 0.9), weight_lr_power=0, warmup_steps=2.5),
    ),
    "schedule-free-frozen": Case("AdamWScheduleFree", _DECAY, dict(lr=0.0)),
    "prodigy-frozen": Case("Prodigy", _PRODIGY, dict(lr=0.0)),
    "prodigy-coupled": Case("Prodigy", _PRODIGY | dict(decouple=False, beta3=0.9, d_coef=2.0)),
    "prodigy-corrected": Case(
        "Prodigy",
        _PRODIGY | dict(use_bias_correction=True, growth_rate=1.1),
        dict(safeguard_warmup=True, eps=1e-3),
    ),
    "prodigy-no-momentum": Case("Prodigy", _PRODIGY | dict(betas=(0.0, 0.9))),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_same_checkpoint(ours, theirs):
    """Ours has all that theirs has."""
    tolerance = 1e-6 if isinstance(ours, torch.optim.NAdam | torch.optim.ASGD) else 1e-10
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert_near(p, q, tolerance, "a weight")
    found = ours.state_dict()
    wanted = theirs.state_dict()
    for number, entry in wanted["state"].items():
        for key, value in entry.items():
            if key == "exp_avg" and isinstance(ours, co.Prodigy) and not ours.defaults["betas"][0]:
                continue  # the reference only carries along the one that it loaded
            actual = found["state"][number][key]
            value = value.expand_as(actual) if key == "p0" else value
            assert_near(actual, value, tolerance, key)
    for group, expected in zip(found["param_groups"], wanted["param_groups"], strict=True):
        for key, value in expected.items():
            assert group[key] == (pytest.approx(value) if type(value) is float else value), key


@every_case
def test_weights_state_and_groups(case):
    opts = [case.build(start(), ours) for ours in (True, False)]
    for opt in opts:
        train(opt, params_of(opt), range(12))
    assert_same_checkpoint(*opts)
    if case.name == "Prodigy":
        assert opts[1].param_groups[0]["d"] > 2 * opts[1].d0


@every_case
@pytest.mark.parametrize("saved_by_ours", [True, False], ids=["to-reference", "from-reference"])
def test_checkpoints_cross(case, saved_by_ours):
    params, others = start(), start()
    source, target = case.build(params, saved_by_ours), case.build(others, not saved_by_ours)
    train(source, params, range(4))
    for p, q in zip(params, others, strict=True):
        q.data.copy_(p)
    target.load_state_dict(through_file(source.state_dict()))
    train(source, params, range(4, 8))
    train(target, others, range(4, 8))
    assert_same_checkpoint(*((source, target) if saved_by_ours else (target, source)))


@pytest.mark.parametrize("name", PACKAGES)
def test_arguments_and_defaults(name):
    ours, theirs = (
        [(a.name, a.default) for a in inspect.signature(cls).parameters.values()]
        for cls in (getattr(co, name), PACKAGES[name])
    )
    assert ours[: len(theirs)] == theirs


_TIMM_LAMB = dict(bias_correction=False, max_grad_norm=None, always_adapt=True)
CAUTIOUS = {
    "AdamW": (co.AdamW, from_timm("adamw", "AdamWLegacy")),
    "Lamb": (partial(co.Lamb, clamp_value=1e9), partial(from_timm("lamb", "Lamb"), **_TIMM_LAMB)),
    "Lion": (co.Lion, from_timm("lion", "Lion")),
}


@pytest.mark.parametrize("name", CAUTIOUS)
def test_caution_is_timms(name):
    ours, theirs = CAUTIOUS[name]
    opts = [
        ours(start(), caution=True, compile=False, **_DECAY),
        theirs(start(), caution=True, **_DECAY),
        ours(start(), compile=False, **_DECAY),
    ]
    for opt in opts:
        train(opt, params_of(opt), range(7, 13))
    cautious, reference, usual = map(params_of, opts)
    torch.testing.assert_close(cautious, reference, rtol=0, atol=1e-9)
    assert (cautious[0] - usual[0]).abs().max() > 1e-3


@pytest.mark.parametrize("name", CAUTIOUS)
def test_a_checkpoint_without_caution_leaves_it_on(name):
    build = partial(CAUTIOUS[name][0], compile=False)
    usual, cautious = build(start()), build(start(), caution=True)
    train(usual, params_of(usual), range(2))
    assert "caution" not in usual.state_dict()["param_groups"][0]
    cautious.load_state_dict(usual.state_dict())
    assert cautious.param_groups[0]["caution"]


def test_rmsprop_bypasses_its_buffer_while_momentum_is_zero():
    opts = [
        co.RMSprop(start(), momentum=0.9, compile=False),
        torch.optim.RMSprop(start(), momentum=0.9),
    ]
    for opt in opts:
        for step, momentum in enumerate([0.9, 0.8, 0, 0.5], 7):
            opt.param_groups[0]["momentum"] = momentum
            train(opt, params_of(opt), [step])
    assert_matches(*opts)


@pytest.mark.parametrize(
    "name, option, value",
    [
        ("RMSprop", "alpha", -0.1),
        ("NAdam", "momentum_decay", -1),
        ("Adadelta", "rho", 1.1),
        ("RAdam", "betas", (0.9, 1.0)),
        ("Rprop", "etas", (0.5, 1.0)),
        ("Rprop", "etas", (0.0, 1.2)),
        ("Rprop", "step_sizes", (1.0,)),
        ("Lion", "betas", (0.9, 1.1)),
        ("Prodigy", "d0", 0),
        ("Prodigy", "slice_p", 11),
        ("Prodigy", "fsdp_in_use", True),
    ],
)
def test_a_bad_option_is_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(co, name)(start(), compile=False, **{option: value})
    with pytest.raises(ValueError, match=option):
        getattr(co, name)([{"params": start(), option: value}], compile=False)
