"""The oracle is only as good as its own checks, none of which run the package."""

import copy

import pytest
import torch

from tests import oracle
from tests.optimizers.trajectories import CASES, assert_follows_record, initial_params
from tests.support import (
    assert_identical,
    assert_matches,
    clone_params,
    make_grads,
    make_params,
    run_steps,
    set_grads,
    snapshot,
    step_inputs,
)
from tests.table import BY_NAME, MAIN, STATE_KINDS, STEP_KINDS, TABLE, over, with_extras


@over(CASES)
def test_follows_the_original_implementations(config):
    params = initial_params()
    assert_follows_record(config, config.build_oracle(params), params)


@over(config for config in TABLE if config.in_torch)
def test_matches_torch_in_weights_and_state(config):
    params, torch_params = make_params(), make_params()
    loop = config.build_oracle(config.groups(params))
    reference = config.build_torch(config.groups(torch_params))
    run_steps(config, loop, params, range(8))
    run_steps(config, reference, torch_params, range(8))
    assert_matches(loop, reference)
    assert_matches(reference, loop)


@over(with_extras(STEP_KINDS), exhaustive=with_extras(TABLE))
def test_clips_the_raw_gradient_as_torch_does(config):
    params, clipped_params = make_params(), make_params()
    loop = config.build_oracle(params, max_grad_norm=5.0)
    unclipped_loop = config.build_oracle(clipped_params)
    norms = []
    for step in range(6):
        grads, loss = step_inputs(params, step)
        config.step(loop, params, grads, loss)
        set_grads(clipped_params, grads)
        norms.append(float(torch.nn.utils.clip_grad_norm_(clipped_params, 5.0)))
        config.step(unclipped_loop, clipped_params, [p.grad for p in clipped_params], loss)
        assert loop.grad_norm == pytest.approx(norms[-1])
    assert min(norms) < 5.0 < max(norms)
    assert_matches(loop, unclipped_loop)


def test_skips_a_nonfinite_step():
    config, params = BY_NAME["lars-adamw"], make_params()
    loop = config.build_oracle(params, skip_nonfinite=True)
    run_steps(config, loop, params, range(2))
    before, grads = snapshot(loop), make_grads(params, seed=2)
    grads[1][0] = torch.nan
    config.step(loop, params, grads)
    assert_identical(snapshot(loop), before)
    assert loop.skipped_steps == 1


@over(STATE_KINDS, exhaustive=MAIN)
def test_a_copy_continues_the_run(config):
    params = make_params()
    loop = config.build_oracle(params)
    run_steps(config, loop, params, range(2))
    twin, twin_params = copy.deepcopy((loop, params))
    run_steps(config, loop, params, range(2, 4))
    run_steps(config, twin, twin_params, range(2, 4))
    assert_identical(snapshot(twin), snapshot(loop))


def test_frozen_rows_train_like_a_table_without_them():
    [table] = make_params([(6, 3)])
    [rows], idle = clone_params([table[:4]]), table[4:].clone()
    frozen = oracle.SparseLamb([table], weight_decay=0.1, sparse=True, idle_rows="freeze")
    dense = oracle.Lamb([rows], weight_decay=0.1)
    for seed in range(3):
        rows.grad = make_params([(4, 3)], seed=seed + 1)[0].detach()
        table.grad = torch.cat([rows.grad, torch.zeros_like(idle)])
        frozen.step()
        dense.step()
    torch.testing.assert_close(table, torch.cat([rows, idle]), rtol=0, atol=1e-14)


def test_debiased_lamb_without_trust_ratio_or_eps_is_adam():
    [p], [q] = make_params([(7,)]), make_params([(7,)])
    lamb, adam = oracle.Lamb([p], eps=0, adam=True, debias=True), torch.optim.Adam([q], eps=0)
    for seed in range(3):
        p.grad = q.grad = make_grads([p], seed)[0]
        lamb.step()
        adam.step()
    torch.testing.assert_close(p, q, rtol=0, atol=1e-14)


@pytest.mark.parametrize("is_constraint", [True, False])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_rescale_adam_is_adam_on_a_multiplier(amsgrad, is_constraint):
    options = dict(lr=0.05, betas=(0.8, 0.5), amsgrad=amsgrad)
    [p] = make_params([(7,)])
    start, alpha = p.detach().clone(), torch.ones((), dtype=torch.float64, requires_grad=True)
    loop, adam = oracle.RescaleAdam([p], **options), torch.optim.Adam([alpha], **options)
    for seed in range(6):
        [p.grad] = make_grads([p], seed)
        [alpha.grad] = torch.autograd.grad(alpha * start @ p.grad, alpha)
        loop.step(is_constraint=is_constraint)
        adam.step()
    torch.testing.assert_close(p, alpha * start, rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [(5, 3), (3, 2, 4), (2, 3, 2, 2), (2, 2, 1, 3, 2)])
def test_output_units_are_slices_along_the_first_dimension(shape):
    [x] = make_params([shape])
    expected = torch.stack([unit.norm() for unit in x])
    torch.testing.assert_close(oracle.unitwise_norm(x, "output").flatten(), expected)
