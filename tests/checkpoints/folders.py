"""Saves and loads a model with its optimizer through torch.distributed.checkpoint."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def save(model, opt, path, options=None):
    weights, state = get_state_dict(model, opt, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load(model, opt, path, options=None, planner=None):
    weights, state = get_state_dict(model, opt, options=options)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=path, planner=planner)
    set_state_dict(
        model,
        opt,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )
