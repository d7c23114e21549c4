"""The short cuts of compiled steps, native or not, give what the long way gives."""

import sys

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.engine import cohort
from compiled_optim.engine.plan import Plan
from compiled_optim.engine.storage import tracker
from tests.engine.models import refused
from tests.support import assert_identical, make_grads, make_params, set_grads, snapshot

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("Adam"),
    pytest.mark.usefixtures("native_tracker", "large_from_1024"),
]
SHAPES = [(4, 4), (7,), (), (0, 3), (2, 3, 2, 2), (40, 33)] + [(3, 5)] * 70


def swap(params, opt):
    torch.utils.swap_tensors(params[1], nn.Parameter(params[1].detach() * 2))


def unfreeze(params, opt):
    params[-1].requires_grad_()


def misaligned(count):
    return torch.frombuffer(bytearray(b"?" * 64), dtype=torch.float32, count=count, offset=1)


AFTER_GRADIENTS = {
    "missing": lambda params, opt: setattr(params[0], "grad", None),
    "transposed": lambda params, opt: setattr(params[0], "grad", params[0].grad.t()),
    "negated": lambda params, opt: setattr(params[0], "grad", torch._neg_view(params[0].grad)),
    "zero": lambda params, opt: setattr(params[0], "grad", torch._efficientzerotensor(4, 4)),
    "expanded": lambda params, opt: setattr(params[0], "grad", torch.ones(1).expand(4, 4)),
    "misaligned": lambda params, opt: setattr(params[1], "grad", misaligned(7)),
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


@pytest.fixture(params=["native", "python"])
def either_tracker(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(tracker, "library", None)
    return request.param


def run(change):
    params = make_params(SHAPES, torch.float32)
    params[-1].requires_grad_(False)
    opt = co.AdamW(params, lr=0.1, compile=True)
    for step in range(9):
        opt.zero_grad()
        if step == 3 and change in BEFORE_GRADIENTS:
            BEFORE_GRADIENTS[change](params, opt)
        set_grads(params, make_grads(params, step, [] if params[-1].requires_grad else [75]))
        if step == 3 and change in AFTER_GRADIENTS:
            AFTER_GRADIENTS[change](params, opt)
        versions = {p: p._version for p in params if p.grad is not None}
        opt.step()
        assert all(p._version > version for p, version in versions.items())
    return snapshot(opt)


@pytest.mark.parametrize("change", [*BEFORE_GRADIENTS, *AFTER_GRADIENTS])
def test_it_notices(change, either_tracker, monkeypatch):
    tracked = run(change)
    monkeypatch.setattr(Plan, "start_tracking", lambda plan: None)
    assert_identical(tracked, run(change))


@pytest.mark.parametrize("change", ["nothing", "missing", "offset", "moved", "shared"])
def test_usual_steps_take_it(change, monkeypatch):
    calls = []
    load = cohort.Cohort.load
    monkeypatch.setattr(cohort.Cohort, "load", lambda *args: calls.append(load(*args)))
    run(change)
    assert len(calls) == 1


def python_lines_of_a_step(tensors):
    params = make_params([(40, 33), (3, 5)] * tensors, torch.float32)
    opt = co.AdamW(params, compile=True)
    lines = []

    def trace(frame, event, _):
        lines.append(frame.f_code.co_name)
        return trace

    for step in range(5):
        set_grads(params, make_grads(params, step))
        opt.param_groups[0]["lr"] *= 0.9
        before = sys.gettrace()
        sys.settrace(trace if step == 4 else before)
        opt.step()
        sys.settrace(before)
    return lines


def test_a_usual_step_loops_over_no_tensor_in_python(either_tracker):
    few, many = python_lines_of_a_step(1), python_lines_of_a_step(9)
    assert "take" in few or either_tracker == "native"
    assert few == many


def test_the_native_tracker_takes_over_when_it_arrives(monkeypatch):
    params = make_params([(4, 4)], torch.float32)
    opt = co.AdamW(params, compile=True)
    set_grads(params, make_grads(params, 0))
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "library", None)
        for _ in range(4):
            opt.step()
    opt.step()
    assert type(opt._engine.plan.selection.tracker) is tracker.Tracker


def test_a_freed_gradient_is_refused(either_tracker):
    params = make_params([(4, 4)], torch.float32)
    opt = co.AdamW(params, compile=True)
    set_grads(params, make_grads(params, 0))
    for _ in range(4):
        opt.step()
    params[0].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        opt.step()


def test_a_sparse_gradient_is_still_refused_and_a_lazy_layer_left_alone(either_tracker):
    params = [*make_params([(4, 4)], torch.float32), nn.UninitializedParameter()]
    opt = co.AdamW(params, compile=True)
    params[0].grad = torch.ones(4, 4)
    for _ in range(4):
        opt.step()
    before = params[0].detach().clone()
    params[0].grad = torch.ones(4, 4).to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradient"):
        opt.step()
    assert_identical(params[0].detach(), before)


def test_a_weight_that_is_moved_onto_another_is_refused(either_tracker):
    params = make_params([(4, 4)] * 2, torch.float32)
    opt = co.AdamW(params, compile=True)
    set_grads(params, make_grads(params, 0))
    for _ in range(4):
        opt.step()
    params[1].data = params[0].data
    for _ in range(6):
        with refused(opt, ValueError, "overlaps"):
            opt.step()
