"""Idle rows, sparse gradients and the special cases of LAMB's trust ratio."""

import pytest
import torch

from compiled_optim.devices import KINDS
from tests.support import (
    Pair,
    assert_identical,
    both_modes,
    make_grads,
    make_params,
    snapshot,
    sparse_grad,
)
from tests.table import over, over_modes

SPARSE = ["sparse-lamb", "sparse-lamb-freeze"]


def with_rows(g, active):
    """Non-zero in the chosen rows only, be it in a single element."""
    rows = torch.zeros_like(g).reshape(-1, g.shape[-1] if g.dim() else 1)
    rows[active] = 1 + g.reshape(rows.shape)[active].abs()
    rows[::3, :-1] = 0
    return rows.reshape(g.shape)


@both_modes
@pytest.mark.parametrize(
    "shape", [(), (5,), (6, 1), (6, 4), (3, 2, 4), (2, 3, 2, 2), (2,) * 5], ids=str
)
@over(SPARSE)
def test_idle_rows_at_every_rank(config, device, compile, shape):
    [p] = make_params([shape], device=device)
    pair = Pair(config, [p], compile)
    [g] = make_grads([p], seed=0)
    pair.step([with_rows(g, slice(None))])
    [before] = snapshot(pair.ours)

    second = with_rows(g, slice(1, None, 2))
    pair.step([second])
    idle = (second == 0).all(-1, keepdim=True).expand_as(p)
    assert idle.any()
    assert torch.equal(p == before["weight"], idle)
    for key in ("exp_avg", "exp_avg_sq"):
        kept = before[key] if config.name == "sparse-lamb-freeze" else torch.zeros_like(p)
        assert_identical(pair.ours.state[p][key][idle], kept[idle])
    pair.step([with_rows(g, slice(None))])


@both_modes
@over(SPARSE)
def test_a_row_is_idle_only_if_every_element_is_zero(config, device, compile):
    [p] = make_params([(4, 2)], device=device)
    before = p.detach().clone()
    # Neither a zero sum nor a square that underflows makes a row idle.
    g = torch.tensor([[1, -1], [1e-200, 0], [0, -0.0], [0, -2]], dtype=torch.float64)
    Pair(config, [p], compile).step([g])
    assert (p == before).all(-1).tolist() == [False, False, True, False]


@both_modes
@pytest.mark.parametrize("coalesce", [False, True], ids=["uncoalesced", "coalesced"])
@over([*SPARSE, "agc-sparse-lamb"])
def test_sparse_gradients_give_the_dense_result(config, device, compile, coalesce):
    large_table = (KINDS[device.type].large // 16 + 3, 16)
    params = make_params([(9, 4), large_table, (40, 4), (6, 2, 3), (11,)], device=device)
    pair = Pair(config, params, compile)
    for step in range(3):
        grads = [sparse_grad(p, step, coalesce) for p in params]
        if step == 1:
            grads[0] = grads[0].to_dense().to_sparse()  # sparse in both dimensions
            grads[2] = grads[2].to_dense()
        pair.step(grads)
        assert params[1].grad.is_sparse
        assert_identical(params[1].grad.to_dense(), grads[1].to_dense())


@both_modes
@over(SPARSE)
def test_sparse_rows_that_are_absent_zero_or_cancel_are_idle(config, device, compile):
    [p] = make_params([(5, 2)], device=device)
    pair = Pair(config, [p], compile)
    pair.step([torch.ones_like(p)])
    before = p.detach().clone()
    values = torch.tensor([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0], [-1.0, -2.0]])
    pair.step([torch.sparse_coo_tensor([[0, 1, 3, 0]], values, p.shape, check_invariants=True)])
    pair.step([torch.zeros_like(p).to_sparse(1)])
    assert (p == before).all(-1).tolist() == [True, True, True, False, True]


@over(SPARSE)
def test_gradient_of_a_sparse_embedding(config, device):
    [table] = make_params([(30, 8)], device=device)
    pair = Pair(config, [table])
    for tokens in ([3, 7, 3, 29], [0, 7, 7]):
        pair.ours.zero_grad()
        tokens = torch.tensor(tokens, device=device)
        torch.nn.functional.embedding(tokens, table, sparse=True).sin().sum().backward()
        pair.step([table.grad])


@over_modes(["lamb", "lamb-as-adam-debias", *SPARSE], compiled=["lamb"])
def test_trust_ratio_is_one_where_a_norm_is_zero(config, device, compile):
    zero_update, zero_weight = params = make_params([(4, 3), (4, 3)], device=device)
    zero_weight.data.zero_()
    before = zero_update.detach().clone()
    pair = Pair(config, params, compile, weight_decay=0)
    pair.step([torch.zeros_like(zero_update), torch.ones_like(zero_weight)])
    assert pair.ours.state[zero_update]["adam_norm"] == 0
    assert pair.ours.state[zero_weight]["weight_norm"] == 0
    assert [pair.ours.state[p]["trust_ratio"] for p in params] == [1, 1]
    assert torch.equal(zero_update, before)
    assert (zero_weight < 0).all()


@both_modes
@over(["lamb", *SPARSE])
def test_zero_lr_moves_the_moments_but_not_the_weights(config, device, compile):
    pair = Pair(config, make_params(device=device), compile, lr=0)
    pair.run(range(2))
    assert_identical(pair.params, make_params(device=device))
    assert pair.ours.state[pair.params[0]]["exp_avg"].any()
