"""The native short cut of compiled steps gives what the Python path gives."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.runtime import cohort
from compiled_optim.storage import tracker
from tests.engine.models import refused
from tests.support import assert_identical, make_grads, make_params, snapshot
from tests.table import set_grads

pytestmark = [
    pytest.mark.xdist_group("Adam"),
    pytest.mark.usefixtures("native_tracker", "large_from_1024"),
]
SHAPES = [(4, 4), (7,), (), (0, 3), (2, 3, 2, 2), (40, 33)] + [(3, 5)] * 70


def swap(params, opt):
    torch.utils.swap_tensors(params[1], nn.Parameter(params[1].detach() * 2))


def unfreeze(params, opt):
    params[-1].requires_grad_()


AFTER_GRADIENTS = {
    "missing": lambda params, opt: setattr(params[0], "grad", None),
    "transposed": lambda params, opt: setattr(params[0], "grad", params[0].grad.t()),
    "negated": lambda params, opt: setattr(params[0], "grad", torch._neg_view(params[0].grad)),
    "zero": lambda params, opt: setattr(params[0], "grad", torch._efficientzerotensor(4, 4)),
    "expanded": lambda params, opt: setattr(params[0], "grad", torch.ones(1).expand(4, 4)),
    "offset": lambda params, opt: setattr(params[1], "grad", torch.arange(9.0)[2:]),
    "large-transposed": lambda params, opt: setattr(params[5], "grad", torch.ones(33, 40).t()),
}
BEFORE_GRADIENTS = {
    "moved": lambda params, opt: setattr(params[0], "data", params[0].data + 1),
    "restrided": lambda params, opt: setattr(params[0], "data", params[0].data.t()),
    "shared": lambda params, opt: params[1].share_memory_(),
    "swapped": swap,
    "unfrozen": unfreeze,
    "state-replaced": lambda params, opt: opt.state[params[1]].update(exp_avg=torch.ones(7)),
    "state-moved": lambda params, opt: opt.state[params[9]]["exp_avg"].set_(torch.ones(3, 5)),
    "state-swapped": lambda params, opt: torch.utils.swap_tensors(
        opt.state[params[9]]["exp_avg"], torch.ones(3, 5)
    ),
    "state-restrided": lambda params, opt: opt.state[params[0]]["exp_avg"].t_(),
    "state-deleted": lambda params, opt: opt.state.pop(params[5]),
}


def run(change):
    params = make_params(SHAPES, torch.float32)
    params[-1].requires_grad_(False)
    opt = co.AdamW(params, lr=0.1, compile=True)
    for step in range(5):
        opt.zero_grad()
        if step == 2 and change in BEFORE_GRADIENTS:
            BEFORE_GRADIENTS[change](params, opt)
        set_grads(params, make_grads(params, step, [] if params[-1].requires_grad else [75]))
        if step == 2 and change in AFTER_GRADIENTS:
            AFTER_GRADIENTS[change](params, opt)
        versions = {p: p._version for p in params if p.grad is not None}
        opt.step()
        assert all(p._version > version for p, version in versions.items())
    return snapshot(opt)


@pytest.mark.parametrize("change", [*BEFORE_GRADIENTS, *AFTER_GRADIENTS])
def test_it_notices(change, monkeypatch):
    tracked = run(change)
    monkeypatch.setattr(tracker, "library", None)
    assert_identical(tracked, run(change))


@pytest.mark.parametrize("change", ["nothing", "missing", "offset", "moved", "shared"])
def test_usual_steps_take_it(change, monkeypatch):
    calls, load = [], cohort.Cohort.load
    monkeypatch.setattr(cohort.Cohort, "load", lambda *args: calls.append(load(*args)))
    run(change)
    assert len(calls) == 1


def test_a_sparse_gradient_is_still_refused_and_a_lazy_layer_left_alone():
    params = [*make_params([(4, 4)], torch.float32), nn.UninitializedParameter()]
    opt = co.AdamW(params, compile=True)
    params[0].grad = torch.ones(4, 4)
    opt.step(), opt.step()
    before = params[0].detach().clone()
    params[0].grad = torch.ones(4, 4).to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradient"):
        opt.step()
    assert_identical(params[0].detach(), before)


def test_a_weight_that_is_moved_onto_another_is_refused():
    params = make_params([(4, 4)] * 2, torch.float32)
    opt = co.AdamW(params, compile=True)
    set_grads(params, make_grads(params, 0))
    opt.step(), opt.step()
    params[1].data = params[0].data
    for _ in range(2):
        with refused(opt, ValueError, "overlaps"):
            opt.step()
