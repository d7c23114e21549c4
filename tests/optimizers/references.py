"""A short run on which our classes are compared with those of other packages."""

import importlib.util
import sys
import types
from pathlib import Path

from tests.support import make_grads, make_params, scale_lr, set_grads


def start():
    params = make_params()
    params[1].data.zero_()  # like a bias
    return params


def train(opt, params, steps):
    """Gradients with a steady part, from which Prodigy learns a rate."""
    for step in steps:
        scale_lr(opt, 1 - step / 20)
        grads = make_grads(params, step, missing=[step])
        for grad, steady in zip(grads, make_grads(params, 99), strict=True):
            if grad is not None:
                grad += steady
        set_grads(params, grads)
        opt.step()


def from_timm(module, name):
    """A class of timm.optim, without importing the rest of timm, which needs torchvision."""
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).with_name("optim"))]
    return getattr(importlib.import_module(f"timm_optim.{module}"), name)
