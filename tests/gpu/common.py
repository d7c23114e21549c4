"""Training beside torch's optimizer, and scripts that need a process of their own."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import compiled_optim as co


def mlp():
    return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 8))


def regression_loss(model, x):
    return (model(x) - x[:, :8]).square().mean()


def by_capture_step(loss_of, model, optimizer):
    return co.capture_step(lambda x: loss_of(model, x), model, optimizer)


def by_loop(loss_of, model, optimizer, clip=None):
    def update(x):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return loss.detach()

    return update


def by_graphed(loss_of, model, optimizer):
    return co.graphed(by_loop(loss_of, model, optimizer), rehearse=True)


def assert_trains_as_torch(route, model, loss_of, batches, tolerance, wrap=None, **extras):
    """Clipped AdamW under a schedule gives the losses of torch's fused step in a plain loop."""
    twin = copy.deepcopy(model).to(batches[0].device)  # `to` gives an RNN one buffer again
    weights = [p for p in model.parameters() if p.requires_grad]
    twins = [p for p in twin.parameters() if p.requires_grad]
    ours = co.AdamW(weights, 3e-3, max_grad_norm=1.0, compile=batches[0].is_cuda, **extras)
    theirs = torch.optim.AdamW(twins, 3e-3, fused=True)
    updates = (
        route(loss_of, wrap(model) if wrap else model, ours),
        by_loop(loss_of, twin, theirs, clip=1.0),
    )
    curves = []
    for update, optimizer in zip(updates, (ours, theirs), strict=True):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        losses = []
        for x in batches * 3:
            losses.append(update(x).item())
            scheduler.step()
        curves.append(losses)
    found, expected = curves
    assert expected[-1] < expected[len(batches) - 1]
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)


def assert_script_passes(text, **environment):
    paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    command = [sys.executable, "-c", textwrap.dedent(text)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
