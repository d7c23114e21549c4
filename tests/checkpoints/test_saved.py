"""Checkpoints of the first release still open. tools/write_checkpoints.py adds new ones."""

import torch

from tests.checkpoints.files import SAVED, STEPS_AFTER
from tests.support import run_steps
from tests.table import MAIN, over


@over(MAIN)
def test_a_saved_checkpoint_continues_its_run(config, device):
    saved = torch.load(SAVED / f"{config.name}.pt", device, weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    opt = config.build(config.groups(params))
    opt.load_state_dict(saved["optimizer"])
    run_steps(config, opt, params, STEPS_AFTER)
    torch.testing.assert_close([p.data for p in params], saved["weights_later"], rtol=0, atol=1e-10)
