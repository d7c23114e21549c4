"""Whole optimizers that each release has pickled open, and train on as they did there."""

import io

import pytest
import torch

from tests.checkpoints.files import SAVED, STEPS_AFTER
from tests.support import run_steps
from tests.table import BY_NAME

PICKLES = {
    release: torch.load(SAVED.with_name(release) / "pickles.pt")
    for release in ("format-1", "format-2")
}


def cases(kind):
    return [
        pytest.param(name, case, id=f"{release}-{name}")
        for release, kinds in PICKLES.items()
        for name, case in kinds[kind].items()
    ]


def unpickled(case):
    return torch.load(io.BytesIO(case["pickle"].numpy().tobytes()), weights_only=False)


def train(model, opt, steps):
    for step in steps:
        opt.zero_grad()
        batch = torch.linspace(-1, 1 + step, 12, dtype=torch.float64).reshape(4, 3).sin()
        model(batch).sin().sum().backward()
        opt.step()


@pytest.mark.parametrize(("name", "case"), cases("table"))
def test_every_optimizer(name, case):
    params, opt = unpickled(case)
    run_steps(BY_NAME[name], opt, params, STEPS_AFTER)
    torch.testing.assert_close([p.detach() for p in params], case["weights_later"])


@pytest.mark.parametrize(("name", "case"), cases("models"))
def test_an_optimizer_with_its_model(name, case):
    model, opt = unpickled(case)
    train(model, opt, STEPS_AFTER)
    # Muon iterates in float32 or less.
    tolerance = dict(rtol=1e-3, atol=1e-3) if "muon" in name else {}
    torch.testing.assert_close(dict(model.state_dict()), case["model_later"], **tolerance)
    if "average_later" in case:
        with opt.ema_weights():
            torch.testing.assert_close(dict(model.state_dict()), case["average_later"])
