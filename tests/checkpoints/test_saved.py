"""Checkpoints of the first release still open. tools/write_checkpoints.py adds new ones."""

import pytest
import torch

from tests.checkpoints.files import SAVED, SAVED_EXTRAS, STEPS_AFTER
from tests.support import run_steps
from tests.table import BY_NAME, MAIN, over


def check_continues(name, config, device, error=1e-10, **extras):
    saved = torch.load(SAVED / f"{name}.pt", device, weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    opt = config.build(config.groups(params), **extras)
    opt.load_state_dict(saved["optimizer"])
    run_steps(config, opt, params, STEPS_AFTER)
    torch.testing.assert_close([p.data for p in params], saved["weights_later"], rtol=0, atol=error)


@over(MAIN)
def test_a_saved_checkpoint_continues_its_run(config, device):
    check_continues(config.name, config, device)


@pytest.mark.parametrize("name", SAVED_EXTRAS)
def test_a_saved_checkpoint_with_narrow_state_continues_its_run(name):
    # The noise of rounding is no part of the format. These two steps move a weight by 0.01.
    error = {"16-bits": 5e-5, "8-bits": 1e-3}[name]
    check_continues(f"adamw-{name}", BY_NAME["adamw"], "cpu", error, **SAVED_EXTRAS[name])
