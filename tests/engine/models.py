"""Parameters and models that reach both kinds of memory: a flat buffer, and their own."""

import contextlib

import pytest
import torch
from torch import nn

from compiled_optim.devices import KINDS
from tests.support import assert_identical, make_params, snapshot

WIDTH = 257


def large_shape(device):
    """Large enough to stay where it is, and not a whole number of tiles."""
    return (KINDS[torch.device(device).type].large // WIDTH + 2, WIDTH)


def mixed_params(device, dtype=torch.float64, seed=0):
    shapes = [(5, 3), large_shape(device), (7,), (2, 3, 2, 2), (), (5, 3)]
    return make_params(shapes, dtype, device, seed)


def make_model(device, dtype=torch.float64):
    """Layer 2 has a large weight. Layer 0 and layer 5 have weights of one shape."""
    rows, width = large_shape(device)
    model = nn.Sequential(
        nn.Linear(4, 4),
        nn.Linear(4, width),
        nn.Linear(width, rows),
        nn.LayerNorm(rows),
        nn.Linear(rows, 4),
        nn.Linear(4, 4),
    )
    generator = torch.Generator().manual_seed(0)
    for p in model.parameters():
        nn.init.normal_(p, std=0.1, generator=generator)
    return model.to(device, dtype)


def batch(model, seed):
    values = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
    return values.to(next(model.parameters()))


def loss_of(model, seed):
    x = batch(model, seed)
    return (model(x) - x).square().mean()


def train(model, opt, steps):
    for step in steps:
        opt.zero_grad()
        loss_of(model, step).backward()
        opt.step()


@contextlib.contextmanager
def refused(opt, error, match):
    """The block raises, and leaves weights and state as they were."""
    before = snapshot(opt)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert_identical(snapshot(opt), before)
