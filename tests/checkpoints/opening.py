"""An optimizer into which the files in tests/data are loaded, and ways to read those."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.checkpoints.files import FORMAT_1
from tests.support import make_grads, make_params, params_of, set_grads

widths = pytest.mark.parametrize("bits", [32, 8])


def start(cls, shapes, dtype=torch.float32, **extras):
    model = torch.nn.ParameterList(make_params(shapes, dtype))
    return model, cls(model.parameters(), compile=False, **extras)


def step(opt, seed=3):
    set_grads(params_of(opt), make_grads(params_of(opt), seed))
    opt.step()


def load_folder(model, opt, name, options=None, planner=None):
    """`name` is that of a folder of format 1, or the whole path of any folder."""
    state = get_optimizer_state_dict(model, opt, options=options)
    # The folder that two ranks wrote has the state under a key.
    whole = {"optimizer": state} if "ranks" in str(name) else state
    dcp.load(whole, checkpoint_id=FORMAT_1 / name, planner=planner)
    set_optimizer_state_dict(model, opt, state, options=options)


def contents(name, tmp_path):
    """All that such a folder holds, read without an optimizer."""
    dcp_to_torch_save(FORMAT_1 / name, tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt", weights_only=False)
