"""Muon's options, against its equations in float64 and the plain form on separate pieces."""

import pytest
import torch
from torch.nn import Parameter

import compiled_optim as co
from compiled_optim import transforms
from compiled_optim.rules.newton_schulz import NS_COEFFICIENTS, TABLES, NewtonSchulz, on_matrix
from tests.support import assert_near, make_grads, make_params

POLAR_EXPRESS, _ = TABLES["polar_express"]


def change(weight, grads, cls=co.Muon, **options):
    """What the steps take from a weight, by default in float64 at lr 1 with no decay."""
    p = Parameter(weight.detach().clone())
    group = dict(params=[p], ns_dtype=torch.float64, weight_decay=0.0, lr=1.0) | options
    opt = cls([group], compile=False)
    for grad in grads:
        p.grad = torch.empty_like(p).copy_(grad)
        opt.step()
    return weight.detach() - p.detach()


def inputs(*shape, steps=2):
    (weight,) = make_params([shape])
    return weight, [make_grads([weight], step)[0] for step in range(steps)]


def by_singular_values(matrix, rows, factor):
    left, s, right = torch.linalg.svd(matrix, full_matrices=False)
    s = s / (factor * s.norm())
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return left * s @ right


@pytest.mark.parametrize("shape", [(6, 9), (32, 70)], ids=["plain", "gram"])
@pytest.mark.parametrize(
    ("options", "rows", "factor"),
    [
        (dict(ns_coefficients="polar_express"), POLAR_EXPRESS, 1.02),
        (dict(ns_coefficients="polar_express", ns_norm_factor=1.01), POLAR_EXPRESS, 1.01),
        (dict(ns_coefficients="polar_express", ns_steps=1), POLAR_EXPRESS[:1], 1.02),
        (dict(ns_steps=0), [], 1),
        (
            dict(ns_coefficients=[[3.0, -3.2, 1.2], [1.5, -0.5, 0]], ns_steps=7),
            [(3.0, -3.2, 1.2)] + [(1.5, -0.5, 0)] * 6,
            1,
        ),
    ],
)
def test_each_iteration_takes_its_row(shape, options, rows, factor):
    weight, (grad,) = inputs(*shape, steps=1)
    expected = by_singular_values(grad, rows, factor)
    assert_near(change(weight, [grad], **options), expected, 1e-9, "Muon's step")

    p = Parameter(torch.zeros_like(weight.mT, memory_format=torch.contiguous_format))
    p.grad = grad.mT
    defaults = options | dict(ns_dtype=torch.float64)
    co.RuleOptimizer([p], co.chain(transforms.orthogonalize), defaults, compile=False).step()
    assert_near(-p.mT, expected, 1e-9, "the transform's step")


@pytest.mark.parametrize("scaling", [None, "match_rms_adamw", "spectral_unclamped"])
@pytest.mark.parametrize("shape", [(12, 3), (2, 12, 5), (12, 2, 1, 2)])
@pytest.mark.parametrize(
    ("option", "sizes"), [(dict(num_heads=3), [4] * 3), (dict(split_sizes=[8, 2, 2]), [8, 2, 2])]
)
def test_blocks_of_rows_are_separate_matrices(option, sizes, shape, scaling):
    weight, grads = inputs(*shape)
    dim = int(len(shape) == 3)
    pieces = zip(*(tensor.split(sizes, dim) for tensor in (weight, *grads)), strict=True)
    expected = [change(piece, own, adjust_lr_fn=scaling) for piece, *own in pieces]
    found = change(weight, grads, adjust_lr_fn=scaling, **option)
    assert_near(found, torch.cat(expected, dim), 1e-12, "the change")


@pytest.mark.parametrize("blocks", [{}, dict(split_sizes=(8, 4))])
@pytest.mark.parametrize(("view", "stack"), [("transposed", ()), ("transposed_stacks", (2,))])
def test_a_transposed_weight_steps_as_the_upright_one(view, stack, blocks):
    weight, grads = inputs(*stack, 12, 3)
    found = change(weight.mT.contiguous(), [g.mT for g in grads], matrix_view=view, **blocks)
    assert_near(found.mT, change(weight, grads, **blocks), 1e-12, "the change")


def test_maximize_and_caution_act():
    weight, grads = inputs(6, 9)
    climbed = change(weight, [-g for g in grads], maximize=True, caution=True)
    assert torch.equal(climbed, change(weight, grads, caution=True))
    second = change(weight, grads) - change(weight, grads[:1])
    agrees = (second * grads[1] > 0).double()
    found = climbed - change(weight, grads[:1], caution=True)
    assert_near(found, second * agrees / agrees.mean(), 1e-12, "the second step")


def test_cautious_decay_acts_where_the_update_shrinks_the_weight():
    weight, (grad,) = inputs(6, 9, steps=1)
    update = change(weight, [grad])
    found = change(weight, [grad], weight_decay=0.3, cautious_decay=True)
    assert_near(found, update + 0.3 * weight * (update * weight >= 0), 1e-12, "the change")


@pytest.mark.parametrize(
    ("transform", "options"),
    [(transforms.add_cautious_decay, {}), (transforms.add_decayed_weights, {"cautious_decay": 1})],
)
def test_cautious_decay_as_a_transform(transform, options):
    p = Parameter(torch.tensor([4.0, 4.0, -4.0, -4.0]))
    p.grad = torch.tensor([1.0, -1.0, -1.0, 0.0])
    co.RuleOptimizer(
        [p], co.chain(transform), options | {"weight_decay": 0.5}, compile=False
    ).step()
    assert p.tolist() == [1, 5, -1, -2]


@pytest.mark.parametrize("shape", [(16, 16), (32, 64)], ids=["plain", "gram"])
@pytest.mark.parametrize("scale", [1e-8, 1e-5, 1.0, 1e4, 1e8])
def test_float16_takes_gradients_of_any_scale(shape, scale):
    weight, (grad,) = inputs(*shape, steps=1)
    found, exact = (
        change(weight.float(), [scale * grad], ns_dtype=dtype)
        for dtype in (torch.float16, torch.float64)
    )
    assert (found - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("coefficients", [NS_COEFFICIENTS, "polar_express"])
@pytest.mark.parametrize("decades", [0, 2, 4, 8, 100])
@pytest.mark.parametrize(("dtype", "margin"), [(torch.float32, 2e-4), (torch.float16, 0.03)])
def test_the_gram_form_holds_on_ill_conditioned_matrices(coefficients, decades, dtype, margin):
    left, _, right = torch.linalg.svd(make_params([(64, 256)])[0].detach(), full_matrices=False)
    matrix = (left * torch.logspace(0, -decades, 64, dtype=torch.float64) @ right)[None]
    iteration = NewtonSchulz.of(coefficients, 5, None, 1e-7, dtype)
    start = matrix / iteration.norm_factor / matrix.norm()
    plain, exact = (on_matrix(start.to(d, copy=True), iteration.rows) for d in (dtype, start.dtype))
    for found in (iteration(matrix.float()), iteration(matrix.mT.float()).mT):
        assert (found - exact).norm() < (plain - exact).norm() + margin * exact.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ns_coefficients="polar"), "one of 'polar_express'"),
        (dict(ns_coefficients=[(1, 2, 3), (1, 2)]), "3 numbers"),
        (dict(ns_coefficients=[]), "3 numbers"),
        (dict(ns_norm_factor=0), "ns_norm_factor must be above 0"),
        (dict(num_heads=4), "does not divide the 6 rows"),
        (dict(num_heads=0), "positive integer"),
        (dict(split_sizes=[2, 2]), "add up to 4, but parameter 0 of group 0 has 6"),
        (dict(split_sizes=3), "list of positive"),
        (dict(split_sizes=[3, 3], num_heads=2), "not both"),
        (dict(matrix_view="flat"), "matrix_view must be one of"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        change(torch.zeros(6, 4), [], **options)


@pytest.mark.parametrize("view", [None, "transposed"])
def test_normuon_has_a_number_for_each_output_and_norms_for_each_block(view):
    weight, grads = inputs(12, 3)
    sizes = [8, 2, 2]
    pieces = zip(*(tensor.split(sizes) for tensor in (weight, *grads)), strict=True)
    expected = torch.cat([change(piece, own, co.NorMuon) for piece, *own in pieces])
    weight, *grads = (t.T.contiguous() if view else t for t in (weight, *grads))
    found = change(weight, grads, co.NorMuon, split_sizes=sizes, matrix_view=view)
    assert_near(found.T if view else found, expected, 1e-12, "the change")
