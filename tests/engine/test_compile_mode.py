"""Whether a step runs compiled: the keyword, the variable, the background, and a failed build."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.kernels import loader
from compiled_optim.kernels.store import warn_once
from tests.engine.models import mixed_params, refused
from tests.kernels.gate import kernels_arrive
from tests.support import (
    Pair,
    assert_matches,
    assert_ran_compiled,
    clone_params,
    make_params,
    run_steps,
    take_step,
)
from tests.table import BY_NAME, over


@pytest.mark.slow
@pytest.mark.parametrize("how", ["keyword", "variable"])
def test_steps_change_over_and_keep_their_state(how, device, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "background" if how == "variable" else "0")
    params = make_params(dtype=torch.float32, device=device)
    copies = clone_params(params)
    opt = co.AdamW(params, lr=0.1, compile="background" if how == "keyword" else None)
    reference = torch.optim.AdamW(copies, lr=0.1)
    for number in range(6):
        with kernels_arrive(lambda number=number: number >= 3):
            take_step(opt, params, number)
        take_step(reference, copies, number)
        assert opt.compiled == (number >= 3)
        assert_matches(opt, reference)
    assert_ran_compiled(opt)


@pytest.mark.slow
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("how", ["prepare", "capture"])
def test_preparing_and_capturing_wait(how, steps_before, device):
    params = make_params(dtype=torch.float32, device=device)
    opt = co.AdamW(params, compile="background")
    with kernels_arrive(lambda: False):
        for number in range(steps_before):
            take_step(opt, params, number)
        assert not opt.compiled
        if how == "prepare":
            opt.prepare()
        else:  # what `capture_step` asks before it records
            engine, inputs = opt._engine_and_inputs()
            engine.fingerprint(inputs)
        take_step(opt, params, steps_before)
    assert_ran_compiled(opt)


def test_other_settings_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="background"):
        co.SGD(make_params(), compile="later")
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "later")
    with pytest.raises(ValueError, match="0, 1 or background"):
        co.SGD(make_params())


@pytest.mark.slow
@over(["adamw"])
@pytest.mark.parametrize(
    ("variable", "keyword", "compiled"),
    [
        ("0", None, False),
        ("1", None, True),
        ("", None, True),
        ("0", True, True),
        ("1", False, False),
    ],
)
def test_the_keyword_outranks_the_variable(config, monkeypatch, variable, keyword, compiled):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", variable)
    params = make_params(dtype=torch.float32)
    opt = config.build(params, keyword)
    run_steps(config, opt, params, [1])
    assert opt.compiled == compiled
    if compiled:
        assert_ran_compiled(opt)
    assert ("compiled by Inductor" if compiled else "eagerly") in opt.explain()


def test_a_bad_compile_setting_is_named(monkeypatch):
    with pytest.raises(TypeError, match="compile must be"):
        BY_NAME["adamw"].build(make_params(), "yes")
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "true")
    with pytest.raises(ValueError, match="COMPILED_OPTIM_COMPILE"):
        BY_NAME["adamw"].build(make_params(), None)


def fail(*args, **kwargs):
    raise ArithmeticError("out of order")


@pytest.fixture
def broken_compiler(monkeypatch):
    def break_it():
        monkeypatch.setattr(loader, "_loaded", {})
        monkeypatch.setattr(loader, "_load", fail)

    return break_it


@pytest.mark.slow
@over(["adamw"])
def test_a_failed_compilation_in_mid_run(config, device, broken_compiler, monkeypatch):
    pair = Pair(config, mixed_params(device, torch.float32), compile=True)
    pair.run([1])
    broken_compiler()
    pair.set(amsgrad=True)
    with refused(pair.ours, RuntimeError, "cannot compile.*out of order"):
        pair.ours.step()
    monkeypatch.undo()
    pair.set(amsgrad=False)
    pair.run([2])


@pytest.mark.slow
def test_by_default_a_failed_compilation_runs_eagerly(device, broken_compiler, monkeypatch):
    monkeypatch.delenv("COMPILED_OPTIM_COMPILE", raising=False)
    warn_once.cache_clear()
    broken_compiler()
    (p,) = make_params([(3,)], device=device)
    p.grad = p.detach().clone()
    opt = co.SGD([p], lr=1.0)
    with pytest.warns(UserWarning, match="eagerly.*out of order"):
        opt.step()
    assert not p.any() and not opt.compiled
