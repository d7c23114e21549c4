"""Graphs replay the ordinary steps, and periodic work is done at its steps all the same."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.docs.test_examples import load
from tests.graphs.simulation import Rehearsal, simulate_graphs
from tests.support import assert_identical, snapshot

STEPS = 14


def make(name, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    cls = co.SOAP if name == "SOAP" else load("shampoo")["Shampoo"]
    return model, cls(model.parameters(), precondition_frequency=4, compile=False)


def run(name, device, wrap, repeats=1):
    model, opt = make(name, device)

    def update(data):
        for _ in range(repeats):
            opt.zero_grad()
            model(data).square().mean().backward()
            opt.step()

    step = wrap(update, model, opt)
    for number in range(STEPS):
        for group in opt.param_groups:
            group.update(lr=0.02 / (1 + number), betas=(0.9, 0.99 - number / 100))
        step(torch.randn(16, 4, generator=torch.Generator().manual_seed(number)).to(device))
    return snapshot(opt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repeats", "replays"), [("SOAP", 1, 9), ("Shampoo", 1, 7), ("SOAP", 3, 4)]
)
def test_graphed(name, repeats, replays, device, counts):
    found = run(name, device, lambda update, *_: co.graphed(update, rehearse=True), repeats)
    assert_identical(found, run(name, device, lambda update, *_: update, repeats))
    assert counts == {"captures": 1, "replays": replays}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "replays"), [("SOAP", 11), ("Shampoo", 8)])
def test_capture_step(name, replays, device, counts, monkeypatch):
    def captured(_, model, opt):
        return co.capture_step(lambda data: model(data).square().mean(), model, opt)

    if device.type == "cpu":
        simulate_graphs(monkeypatch)
    assert_identical(run(name, device, captured), run(name, device, lambda update, *_: update))
    assert counts == {"captures": 1, "replays": replays}


def test_a_graph_of_the_users_own_is_refused_since_it_would_never_renew_the_bases():
    model, opt = make("SOAP", "cpu")
    model(torch.ones(4)).sum().backward()
    opt.step()
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="capture_step or graphed"), Rehearsal().recording():
        opt.step()
    assert_identical(snapshot(opt), before)
