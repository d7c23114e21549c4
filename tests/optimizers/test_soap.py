"""SOAP and NorMuon beside pytorch_optimizer's. SOAP's factors have full rank from the start."""

import pytest
import pytorch_optimizer
import torch

import compiled_optim as co
from compiled_optim.rules.axes import Axes
from tests import oracle
from tests.support import (
    assert_identical,
    assert_near,
    clone_params,
    make_params,
    set_grads,
    snapshot,
)

THEIR_NAMES = dict(max_precond_dim="max_precondition_dim", normalize_grads="normalize_gradient")


def changes(build, shapes, steps=9, dtype=torch.float64, rounded_to=torch.float64, spoilt=()):
    params = make_params(shapes, dtype)
    start = clone_params(params)
    opt = build(params)
    for step in range(steps):
        grads = make_params(shapes, rounded_to, seed=step + 1)
        set_grads(params, [g.detach() * (torch.inf if step in spoilt else 1) for g in grads])
        opt.step()
    return [p.double() - first.double() for p, first in zip(params, start, strict=True)], opt


def soap(**options):
    return lambda params: co.SOAP(params, precondition_frequency=3, compile=False, **options)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(8, 8), (8, 8), (5,), (4, 3, 5), (3, 4, 2, 2)], {}),
        ([(6, 12), (12, 6), (12, 12)], dict(max_precond_dim=8, shampoo_beta=0.7)),
        ([(5, 5)], dict(normalize_grads=True, correct_bias=False, betas=(0.8, 0.9), eps=1e-12)),
        ([(6, 3, 2), (2, 3, 3, 2)], dict(merge_dims=True, max_precond_dim=6)),
        ([(2, 2, 3, 3)], dict(merge_dims=True, max_precond_dim=6, data_format="channels_last")),
    ],
)
def test_soap_equals_the_reference(shapes, options):
    renamed = {THEIR_NAMES.get(name, name): value for name, value in options.items()}
    expected, _ = changes(
        lambda params: pytorch_optimizer.SOAP(params, precondition_frequency=3, **renamed), shapes
    )
    for ours, theirs in zip(changes(soap(**options), shapes)[0], expected, strict=True):
        assert_near(ours, theirs, 1e-4, "the change")  # its QR is in float32


def test_soap_equals_the_float64_loop_with_every_dimension_rotated():
    shapes = [(8, 8), (4, 3, 5), (2,), ()]
    options = dict(precondition_1d=True)
    expected, _ = changes(lambda p: oracle.SOAP(p, precondition_frequency=3, **options), shapes)
    found, opt = changes(soap(**options), shapes)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, 1e-9, "the change")
    assert [entry["step"] for entry in opt.state.values()] == [8] * 4


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((2, 3), (6,)), ((20, 1, 3, 2), (20, 6)), ((1, 20, 4, 4), (20, 4, 4)), ((1, 1), (1,))],
)
def test_dimensions_merge_from_the_left(shape, sizes):
    assert Axes.of(shape, 10, merge=True, channels_last=False).sizes == sizes


@pytest.mark.parametrize("extras", [{}, dict(state_bits=8), dict(precision="master")], ids=str)
def test_soap_on_bf16_weights_follows_float32(extras):
    options = dict(shapes=[(64, 64)], rounded_to=torch.bfloat16)
    (found,), opt = changes(soap(lr=0.1, **extras), dtype=torch.bfloat16, **options)
    (expected,), _ = changes(soap(lr=0.1), dtype=torch.float32, **options)
    assert (found - expected).norm() < 0.08 * expected.norm()
    (entry,) = opt.state.values()
    assert entry["Q_0"].dtype == torch.float32 and entry["exp_avg"].itemsize >= 2


def test_a_skipped_step_of_soap_changes_nothing():
    before, after = (
        snapshot(changes(soap(skip_nonfinite=True), [(4, 4)], steps, spoilt=[2])[1])
        for steps in (2, 3)
    )
    assert_identical(after, before)


def test_soap_finds_its_bases_after_its_first_steps_have_overflowed():
    _, opt = changes(soap(skip_nonfinite=True), [(4, 4)], 3, spoilt=[0, 1])
    (entry,) = opt.state.values()
    rotated = entry["Q_0"].T @ entry["GG_0"] @ entry["Q_0"]
    assert entry["GG_0"].triu(1).any()
    torch.testing.assert_close(rotated, rotated.diag().diag())


@pytest.mark.parametrize(
    "options", [dict(precondition_frequency=0), dict(data_format="NHWC"), dict(shampoo_beta=1.0)]
)
def test_soap_names_a_bad_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        co.SOAP(make_params(), **options)


def test_normuon_equals_the_reference():
    shapes = [(24, 8), (8, 24), (8, 2, 3, 3)]
    options = dict(lr=0.02, beta2=0.8, weight_decay=0.1)
    found, _ = changes(lambda p: co.NorMuon(p, compile=False, **options), shapes)
    expected, _ = changes(
        lambda p: pytorch_optimizer.NorMuon([{"params": p, "use_muon": True}], **options), shapes
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()  # it iterates in bfloat16
