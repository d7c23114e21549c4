"""A sparse gradient with few rows updates only those, and gives the dense result."""

from unittest import mock

import pytest
import torch

from compiled_optim.devices import KINDS
from compiled_optim.engine import runner
from tests.support import Pair, both_modes, make_grads, make_params
from tests.table import over

ROW_RULES = ["sparse-lamb-freeze", "adagrad", "sgd-plain"]


def few_rows(p, count, seed):
    """Unsorted, with a repeated row."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(len(p), (count,), generator=generator)
    rows[-1] = rows[0]
    values = torch.randn((count, *p.shape[1:]), dtype=p.dtype, generator=generator)
    return torch.sparse_coo_tensor(rows[None], values, p.shape, check_invariants=True).to(p.device)


def assert_only_rows_are_updated(config, device, monkeypatch, shape, compile=False, **extras):
    monkeypatch.setattr(KINDS[device.type], "large", 1024)
    monkeypatch.setattr(runner, "RowUpdate", mock.Mock(wraps=runner.RowUpdate))
    params = make_params([shape, (5, 3), (64, 32)], device=device)
    pair = Pair(config, params, compile, **extras)
    pair.step(make_grads(params, 0))
    # The listed rows are a small tensor themselves, and then a large one.
    for step, count in enumerate([1, 7, 200, 7], 1):
        pair.step([few_rows(params[0], count, step), *make_grads(params, step)[1:]])
    pair.step(make_grads(params, 5))
    assert runner.RowUpdate.call_count == 4


@both_modes
@pytest.mark.parametrize("shape", [(900, 8), (900, 7), (900, 2, 3)], ids=str)
@over(ROW_RULES)
def test_few_rows_give_the_dense_result(config, device, compile, shape, monkeypatch):
    assert_only_rows_are_updated(config, device, monkeypatch, shape, compile)


@over(ROW_RULES)
def test_few_rows_count_in_the_clipping_norm(config, device, monkeypatch):
    assert_only_rows_are_updated(config, device, monkeypatch, (900, 8), max_grad_norm=1.0)
