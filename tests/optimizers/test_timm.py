"""ADOPT, MARS and Adan against timm's classes, with the options that the table leaves out."""

import inspect
from functools import partial

import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.optimizers.references import from_timm, start, train
from tests.support import assert_near, make_params, params_of

THEIRS = {name: from_timm(name.lower(), name.title()) for name in ("ADOPT", "MARS", "Adan")}
_DECAY = dict(lr=0.01, weight_decay=0.1)
# The class, its options, and those of a second group.
CASES = {
    **{name: (name, {}, {}) for name in THEIRS},
    "adopt-l2": ("ADOPT", _DECAY | dict(maximize=True, caution=True), dict(clip_exp=None, eps=0.1)),
    "adopt-corrected": ("ADOPT", _DECAY | dict(decoupled=True, corrected_weight_decay=True), {}),
    "mars-vectors": ("MARS", _DECAY | dict(optimize_1d=True, caution=True), dict(gamma=1.0)),
    "mars-lion": ("MARS", _DECAY | dict(mars_type="lion", lr_1d_factor=3.0, betas=(0.5, 0.7)), {}),
    "adan-no-prox": ("Adan", _DECAY | dict(caution=True), dict(no_prox=True, betas=(0, 0, 0))),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def build(case, params, ours):
    name, options, second = case
    cls = partial(getattr(co, name), compile=False) if ours else THEIRS[name]
    return cls([{"params": params[::2]}, {"params": params[1::2], **second}], **options)


def assert_same_weights(ours, theirs):
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert_near(p, q, 1e-10, "a weight")


@pytest.mark.parametrize("name", THEIRS)
def test_arguments_and_defaults(name):
    ours, theirs = (
        [(a.name, a.kind, a.default) for a in inspect.signature(cls).parameters.values()]
        for cls in (getattr(co, name), THEIRS[name])
    )
    assert ours[:-1] == theirs


@every_case
def test_weights_and_state(case):
    ours, theirs = (build(case, start(), ours) for ours in (True, False))
    for opt in (ours, theirs):
        train(opt, params_of(opt), range(12))
    assert_same_weights(ours, theirs)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        for key, value in theirs.state[q].items():
            assert_near(ours.state[p].get(key, torch.zeros_like(p)), value, 1e-10, key)


@every_case
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_timms_checkpoint_goes_on_as_timm_would(case, steps):
    params, others = start(), start()
    theirs, ours = build(case, params, False), build((case[0], {}, {}), others, True)
    train(theirs, params, range(steps))
    for p, q in zip(params, others, strict=True):
        q.data.copy_(p)
    ours.load_state_dict(through_file(theirs.state_dict()))
    train(theirs, params, range(steps, 8))
    train(ours, others, range(steps, 8))
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(("saver", "loader"), [("ADOPT", "AdamW"), ("MARS", "AdamW")])
def test_adams_moments_do_not_make_a_checkpoint_adams(saver, loader):
    for source, target in ((THEIRS[saver], loader), (getattr(torch.optim, loader), saver)):
        opt = source(start())
        train(opt, params_of(opt), range(2))
        with pytest.raises(ValueError, match="cannot load"):
            getattr(co, target)(start(), compile=False).load_state_dict(opt.state_dict())


def test_adan_restarts_as_timms():
    opts = [build(CASES["Adan"], start(), ours) for ours in (True, False)]
    for opt in opts:
        train(opt, params_of(opt), range(3))
        opt.restart_opt()
        train(opt, params_of(opt), range(3, 6))
    assert_same_weights(*opts)


def test_adopt_takes_complex_weights():
    opts = []
    for ours in (True, False):
        params = [torch.nn.Parameter(torch.complex(p, p * p).detach()) for p in make_params()]
        opts.append(build(CASES["adopt-l2"], params, ours))
        for _ in range(4):
            for p in params:
                p.grad = p.detach().sin()
            opts[-1].step()
    assert_same_weights(*opts)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("ADOPT", "differentiable", True),
        ("ADOPT", "clip_exp", float("nan")),
        ("MARS", "mars_type", "shampoo"),
        ("MARS", "betas_1d", (0.9, 1.0)),
        ("Adan", "betas", (0.9, 0.99)),
    ],
)
def test_a_bad_option_is_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(co, name)(start(), compile=False, **{option: value})
