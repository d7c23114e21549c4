"""Hand-placed DTensors, beside the float64 loop on the whole tensors."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from compiled_optim.devices import KINDS
from tests.distributed.common import assert_all_near, each, gather, mesh
from tests.distributed.placements import COLUMNS, COPIES, PLAIN, ROWS, give_grads, place
from tests.distributed.ranks import ON_RANKS
from tests.support import assert_identical, make_grads, step_inputs
from tests.table import BY_NAME

pytestmark = ON_RANKS

SHAPES = [(5, 3), (1, 4), (2, 3, 2, 2), (7,), (3, 300), (1,)]
# Two rows of this length are more than one eager piece, and one row is less.
WIDE = KINDS["cpu"].piece // 2 + 3
# On the two ranks, these are large and large, large and small, and large and empty.
WIDE_SHAPES = [(5, 3), (4, WIDE), (3, WIDE), (7,), (1, 2 * WIDE)]
# A mesh's shape, and each tensor's shape and placements.
LAYOUTS = {
    "rows": ((2,), [(shape, ROWS) for shape in SHAPES]),
    "wide-rows": ((2,), [(shape, ROWS) for shape in WIDE_SHAPES]),
    "columns": ((2,), [(shape, COLUMNS) for shape in [(3, 5), (4, 1), (WIDE, 3), (2, 3, 2)]]),
    "one-rank-empty": ((2,), [(shape, ROWS) for shape in [(1, 4), (1,), (1, 300)]]),
    "mixed": (
        (2,),
        [((5, 3), ROWS), ((6,), COPIES), ((4, 2), PLAIN), ((), COPIES), ((2, 3), COLUMNS)],
    ),
    "replicas-of-shards": ((2, 1), [(shape, COPIES + ROWS) for shape in SHAPES[:4]]),
    "shards-of-one-replica": ((1, 2), [(shape, COPIES + ROWS) for shape in SHAPES[:4]]),
}


def take_step(config, opt, loss=1.0):
    if config.needs_loss:
        opt.step(loss=loss)
    else:
        opt.step()


def follow_the_oracle(config, layout, **extras):
    originals, params = place(*LAYOUTS[layout])
    opt = config.build(config.groups(params), **extras)
    oracle = config.build_oracle(config.groups(originals), **extras)
    for step in range(3):
        grads, loss = step_inputs(originals, step)
        config.step(oracle, originals, grads, loss)
        give_grads(params, grads)
        take_step(config, opt, loss)
        if "max_grad_norm" in extras:
            norm = math.hypot(*(grad.norm() for grad in grads if grad is not None))
            assert float(opt.grad_norm) == pytest.approx(norm, rel=1e-6)
    result = gather(opt)
    assert_all_near(result, gather(oracle), 1e-10)
    return result


@each(
    [
        "sgd",
        "adam-amsgrad-maximize",
        "adagrad",
        "sparse-lamb",
        "sparse-lamb-freeze",
        "lars-adamw",
        "lars-torch-sgd",
        "agc-output-adamw",
        "lars-agc-sgd",
    ]
)
def test_rules_shard_by_rows(ranks, config):
    assert_identical(*ranks.run(follow_the_oracle, config, "rows"))


@each(["sparse-lamb-freeze", "agc-output-adamw"])
def test_rules_with_smaller_units_shard_large_tensors(ranks, config):
    assert_identical(*ranks.run(follow_the_oracle, config, "wide-rows"))


@pytest.mark.parametrize("layout", LAYOUTS)
@each(["lamb", "sgdlars", "delta-adagrad", "rescale-adam"])
def test_norms_are_those_of_the_whole_tensor(ranks, config, layout):
    assert_identical(*ranks.run(follow_the_oracle, config, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@each(["sgd", "lamb"])
def test_clipping_counts_each_element_once(ranks, config, layout):
    extras = dict(max_grad_norm=0.5, skip_nonfinite=True)
    assert_identical(*ranks.run(follow_the_oracle, config, layout, **extras))


def with_partial_gradients(config):
    originals, params = place((2,), [((5, 3), COPIES), ((4, 2), ROWS)])
    opt = config.build(params)
    oracle = config.build_oracle(originals)
    shares = [make_grads(originals, seed) for seed in (0, 1)]
    config.step(oracle, originals, [a + b for a, b in zip(*shares, strict=True)])
    for param, share in zip(params, shares[dist.get_rank()], strict=True):
        param.grad = DTensor.from_local(share, mesh(2), [Partial()])
    opt.step()
    return gather(opt), gather(oracle)


@each(["lamb"])
def test_partial_gradients_are_added_up(ranks, config):
    for ours, oracle in ranks.run(with_partial_gradients, config):
        assert_all_near(ours, oracle, 1e-10)


def in_low_precision(config, layout, precision):
    originals, params = place(*LAYOUTS[layout], torch.bfloat16)
    opt = config.build(params, precision=precision)
    unsharded = config.build(originals, precision=precision)
    for step in range(2):
        grads = make_grads(originals, step)
        config.step(unsharded, originals, grads)
        give_grads(params, grads)
        opt.step()
    return gather(opt), gather(unsharded)


@pytest.mark.parametrize("precision", ["stochastic", "master"])
@pytest.mark.parametrize("layout", ["wide-rows", "mixed"])
@each(["lamb"])
def test_precisions_shard_and_replicas_stay_identical(ranks, config, layout, precision):
    (first, unsharded), (second, _) = ranks.run(in_low_precision, config, layout, precision)
    assert_identical(first, second)
    assert_all_near(first, unsharded, 3e-2)


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


def count_collectives(config, tensors, **extras):
    shapes = [(3, WIDE), (4, WIDE)] + [(n + 1, 3) for n in range(tensors - 2)]
    originals, params = place((2,), [(shape, ROWS) for shape in shapes])
    opt = config.build(config.groups(params), **extras)
    give_grads(params, make_grads(originals, 0))
    take_step(config, opt)
    with Collectives() as collectives:
        take_step(config, opt)
    return collectives.count


@pytest.mark.parametrize(
    ("name", "extras", "expected"),
    [
        ("adamw", {}, 0),
        ("adamw", dict(max_grad_norm=1.0, skip_nonfinite=True), 1),
        ("lamb", {}, 1),
        ("lamb", dict(max_grad_norm=1.0), 2),
        ("lars-adamw", {}, 1),
        ("delta-adagrad", {}, 1),
        ("rescale-adam", {}, 1),
        ("prodigy", {}, 1),
        ("adamw-cautious", {}, 1),
        ("schedule-free", {}, 0),
    ],
    ids=str,
)
def test_collectives_do_not_grow_with_the_tensors(ranks, name, extras, expected):
    for tensors in (2, 30):
        assert ranks.run(count_collectives, BY_NAME[name], tensors, **extras) == [expected] * 2


def count_for_shapes(config, shapes):
    originals, params = place((2,), [(shape, ROWS) for shape in shapes])
    opt = config.build(params)
    give_grads(params, make_grads(originals, 0))
    take_step(config, opt)
    with Collectives() as collectives:
        take_step(config, opt)
    return collectives.count


@each(["muon"])
def test_muon_has_two_collectives_for_each_shape_of_matrix(ranks, config):
    for copies in (1, 15):
        assert ranks.run(count_for_shapes, config, [(5, 3), (4, 6), (7,)] * copies) == [4, 4]


def with_a_fault_on_one_rank(config, layout, faulty, value):
    originals, params = place(*LAYOUTS[layout])
    opt = config.build(params, skip_nonfinite=True)
    snapshots = []
    for step in range(3):
        give_grads(params, make_grads(originals, step))
        if step == 1 and dist.get_rank() == 1:
            params[faulty].grad.to_local().view(-1)[-1] = value
        take_step(config, opt)
        snapshots.append(gather(opt))
    return snapshots, int(opt.skipped_steps)


@pytest.mark.parametrize(
    ("layout", "faulty", "value"),
    [("rows", 0, math.nan), ("wide-rows", 2, math.inf), ("replicas-of-shards", 2, -math.inf)],
)
@each(["adamw", "lamb"])
def test_a_nonfinite_gradient_on_one_rank_skips_the_step_on_all(
    ranks, config, layout, faulty, value
):
    results = ranks.run(with_a_fault_on_one_rank, config, layout, faulty, value)
    for (before, skipped, after), count in results:
        assert_identical(skipped, before)
        assert count == 1
        assert after[0]["step"] == 2
        assert not torch.equal(after[0]["weight"], before[0]["weight"])
    assert_identical(*results)


def refusal(config, placement):
    originals, _ = place((2,), [((4, 6), PLAIN)])
    local = originals[0].detach().clone()
    param = nn.Parameter(DTensor.from_local(local, mesh(2), [placement]))
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError) as caught:
        config.build([("head.weight", param)]).step()
    assert_identical(param.to_local(), originals[0])
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "placement", "cause"),
    [
        ("agc-sgd", Shard(1), "columns"),
        ("adafactor", Shard(1), "rows"),
        ("agc-output-adamw", Shard(1), "slices"),
        ("sparse-lamb", Shard(1), "rows"),
        ("adamw", Partial(), "cannot be updated"),
    ],
    ids=str,
)
def test_a_layout_that_a_rule_cannot_shard_is_refused_by_name(ranks, name, placement, cause):
    for message in ranks.run(refusal, BY_NAME[name], placement):
        assert "head.weight" in message
        assert repr(placement) in message
        assert cause in message


def compiled_beside_eager(config):
    """The second tensor has several tiles on one rank, and none on the other."""
    results = []
    for compile in (True, False):
        originals, params = place((2,), [((140, 9), ROWS), ((1, 5000), ROWS)], torch.float32)
        opt = config.build(params, compile)
        for step in range(3):
            give_grads(params, make_grads(originals, step))
            opt.step()
        assert opt.compiled == compile
        results.append(gather(opt))
    assert_all_near(*results, 1e-5)


@each(["lamb", "adafactor"])
def test_kernels_exchange_whole_totals(ranks, config):
    ranks.run(compiled_beside_eager, config)
