"""The native short cut of compiled CPU steps gives what the Python path gives."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.engine import geometry, pack, plan, private, roll_call
from tests.support import assert_identical, make_grads, make_params, snapshot
from tests.table import set_grads

pytestmark = pytest.mark.xdist_group("Adam")
SHAPES = [(4, 4), (7,), (), (0, 3), (2, 3, 2, 2), (40, 33)] + [(3, 5)] * 70


@pytest.fixture(autouse=True)
def one_large_tensor(monkeypatch):
    monkeypatch.setitem(geometry.LARGE, "cpu", 1024)


def swap(params, opt):
    torch.utils.swap_tensors(params[1], nn.Parameter(params[1].detach() * 2))


def unfreeze(params, opt):
    params[-1].requires_grad_()


AFTER_GRADIENTS = {
    "missing": lambda params, opt: setattr(params[0], "grad", None),
    "transposed": lambda params, opt: setattr(params[0], "grad", params[0].grad.t()),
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
    native = run(change)
    monkeypatch.setattr(plan, "library", lambda: None)
    assert_identical(native, run(change))


def test_usual_steps_take_it(monkeypatch):
    calls, gather = [], pack.Pack._gather
    monkeypatch.setattr(pack.Pack, "_gather", lambda *args: calls.append(gather(*args)))
    run("nothing")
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


def test_a_failed_build_warns_with_the_cause(monkeypatch):
    def fail(source):
        raise OSError("no such header")

    monkeypatch.setattr(private, "load_native", fail)
    with pytest.warns(UserWarning, match="no such header"):
        assert roll_call.library.__wrapped__() is None
