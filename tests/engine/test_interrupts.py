"""Ctrl-C at every line of a step, a rebuild and a load. Afterwards, training goes on correctly."""

import collections
import linecache
import os
import sys

import pytest
import torch

import compiled_optim as co
from tests.support import (
    assert_ran_compiled,
    clone_params,
    make_grads,
    make_params,
    params_of,
    set_grads,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("Adam"),
    pytest.mark.usefixtures("large_from_1024"),
]
SHAPES = [(4, 4), (4, 4), (7,), (40, 33)]
# The other layers keep nothing from one step to the next.
FOLDERS = tuple(
    os.path.join(os.path.dirname(co.__file__), name)
    for name in ("optimizers", "core", "engine", "checkpoints")
)


def run_traced(action, stop_at=None):
    """Count how often each line runs, and interrupt before the run that `stop_at` names."""
    counts = collections.Counter()

    def on_line(frame, event, _):
        if event == "line":
            counts[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, counts[line]) == stop_at:
                raise KeyboardInterrupt
        return on_line

    before = sys.gettrace()
    sys.settrace(
        lambda frame, *_: on_line if frame.f_code.co_filename.startswith(FOLDERS) else None
    )
    try:
        action()
    finally:
        sys.settrace(before)
    return counts


def interrupt_everywhere(arrange, check):
    """`arrange` returns the action. A line in a loop is interrupted halfway through its runs."""
    arrange()()
    counts = run_traced(arrange())
    interrupted = 0
    for line, count in counts.items():
        # Python lets no signal in between a block's end and the call of its `__exit__`.
        if linecache.getline(*line).lstrip().startswith(("with ", "try:")):
            continue
        try:
            run_traced(arrange(), (line, count // 2 + 1))
        except KeyboardInterrupt:
            interrupted += 1
        assert torch.is_grad_enabled()
        check(line)
    assert interrupted > len(counts) * 0.8


def values_of(opt):
    """All weights and state as one vector. No state is the same as zeros."""
    parts = []
    for p in params_of(opt):
        entry = opt.state.get(p, {})
        zeros = torch.zeros_like(p)
        parts += [p, entry.get("step", torch.zeros(()))]
        parts += [entry.get("exp_avg", zeros), entry.get("exp_avg_sq", zeros)]
    return torch.cat([part.detach().flatten() for part in parts])


def are_close(ours, theirs):
    return torch.isclose(ours, theirs, rtol=1e-5, atol=1e-6)


def copy_into(reference, opt):
    reference.state.clear()
    reference.param_groups[0]["lr"] = opt.param_groups[0]["lr"]
    reference.param_groups[0]["params"] = clone_params(params_of(opt))
    for p, q in zip(params_of(opt), params_of(reference), strict=True):
        q.grad = p.grad
        reference.state[q] = {key: value.clone() for key, value in opt.state.get(p, {}).items()}


def change_lr(opt, params):
    opt.param_groups[0]["lr"] = 0.02


def change_gradients(opt, params):
    opt.state.pop(params[1])
    grad, params[1].grad = params[1].grad, None
    opt.step()
    params[0].grad = None
    params[1].grad = grad


def edit_state(opt, params):
    opt.state[params[0]]["exp_avg"] = torch.ones(4, 4).t()
    opt.state[params[3]]["exp_avg_sq"] = torch.ones(40, 33)
    del opt.state[params[1]]


def reorder(opt, params):
    opt.param_groups[0]["params"].reverse()


def load(opt, params):
    other = torch.optim.AdamW(clone_params(params), lr=0.02)
    set_grads(params_of(other), make_grads(params, 5, missing=[1]))
    other.step()
    return other.state_dict()


# Python swallows an interrupt that comes during a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("change", [change_lr, change_gradients, edit_state, reorder, load])
def test_training_goes_on_after_an_interrupt(change, tracked):
    params = make_params(SHAPES, torch.float32)
    opt = co.AdamW(params, compile=tracked)
    reference = torch.optim.AdamW(clone_params(params))
    grads = make_grads(params, 0)
    ends = []

    def go_on():
        opt.param_groups[0]["lr"] = 0.01
        set_grads(params, grads)
        copy_into(reference, opt)
        for each in (opt, reference):
            each.step()

    def arrange():
        if opt.param_groups[0]["params"][0] is not params[0]:
            reorder(opt, params)
        opt.param_groups[0]["lr"] = 0.01
        set_grads(params, grads)
        opt.step()
        saved = change(opt, params)
        copy_into(reference, opt)
        if saved:
            reference.load_state_dict(saved)
        else:
            reference.step()
        ends[:] = values_of(opt), values_of(reference)
        return (lambda: opt.load_state_dict(saved)) if saved else opt.step

    def check(line):
        now = values_of(opt)
        assert (are_close(now, ends[0]) | are_close(now, ends[1])).all(), line
        go_on()
        assert are_close(values_of(opt), values_of(reference)).all(), line

    interrupt_everywhere(arrange, check)
    if tracked:
        assert_ran_compiled(opt)
        assert opt._engine.plan.selection.tracker is not None


@pytest.mark.parametrize("inner", [co.SGD, torch.optim.SGD], ids=["ours", "torch"])
def test_an_interrupted_wrapper_leaves_its_optimizer_as_it_was(inner):
    (p,) = make_params([(3,)])
    plain = inner([p], lr=0.1, weight_decay=0.5)
    opt = co.LARS(plain, compile=False)

    def arrange():
        p.data.fill_(1)
        p.grad = torch.ones_like(p)
        opt.step()
        return opt.step

    def check(line):
        p.data.fill_(1)
        p.grad = torch.ones_like(p)
        plain.step()
        assert p.tolist() == pytest.approx([0.85] * 3), line

    interrupt_everywhere(arrange, check)
