"""SparseAdam advances what a gradient lists, and only that."""

import pytest
import torch

from tests.support import (
    Pair,
    assert_identical,
    assert_matches,
    both_modes,
    make_params,
    sparse_grad,
)
from tests.table import over

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
# The last has so many rows that only the listed ones are visited.
SHAPES = [(9, 4), (11,), (6, 2, 3), (300, 8)]


def listing(p, indices, values):
    indices = torch.tensor(indices, dtype=torch.int64).view(1, -1)
    values = torch.tensor(values).view(-1, *[1] * (p.dim() - 1)).expand(-1, *p.shape[1:])
    return torch.sparse_coo_tensor(indices, values.clone(), p.shape).to(p)


@both_modes
@over(["sparse-adam"])
def test_repeated_zero_cancelling_and_no_rows(config, device, compile):
    pair = Pair(config, make_params(SHAPES, device=device), compile)
    copies = make_params(SHAPES, device=device)
    theirs = config.build_torch(copies)
    for make in (
        lambda p: listing(p, [0, 1, 2, 3], [1.0, 2.0, 3.0, 4.0]),
        lambda p: listing(p, [0, 1, 2, 2], [0.0, -0.0, 1.0, -1.0]),
        lambda p: listing(p, [], []),
        lambda p: sparse_grad(p, 0),
    ):
        grads = [make(p.detach()) for p in pair.params]
        pair.step(grads)
        config.step(theirs, copies, grads)
        assert_matches(pair.ours, theirs)


@over(["sparse-adam"])
def test_a_row_listed_with_zeros_moves_and_an_unlisted_one_stays(config, device):
    params = make_params(SHAPES, device=device)
    opt = config.build(params)
    config.step(opt, params, [listing(p.detach(), [0, 1], [1.0, 1.0]) for p in params])
    before = [p.detach().clone() for p in params]
    config.step(opt, params, [listing(p.detach(), [0], [0.0]) for p in params])
    assert all((p[0] < old[0]).all() for p, old in zip(params, before, strict=True))
    assert_identical([p[1:] for p in params], [old[1:] for old in before])
