import io

import pytest
import torch
from torch import nn

# transformers and lightning are slow to import, so one xdist worker runs all that need them.
one_worker = pytest.mark.xdist_group("frameworks")


def make_mlp(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)


def make_batch(step, shape=(8, 4), dtype=torch.float64, device="cpu"):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(step)).to(device, dtype)
    return x, x[..., :2] * x[..., 2:]


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def transfer(sources, targets):
    """Save each of `sources` to one file, and load that into `targets`."""
    file = io.BytesIO()
    torch.save([source.state_dict() for source in sources], file)
    file.seek(0)
    for target, saved in zip(targets, torch.load(file, map_location="cpu"), strict=True):
        target.load_state_dict(saved)
