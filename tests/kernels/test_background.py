import pytest
import torch

import compiled_optim as co
from tests.kernels.gate import kernels_arrive
from tests.support import assert_matches, assert_ran_compiled, clone_params, make_grads, make_params


def step(opt, params, number):
    for p, grad in zip(params, make_grads(params, number), strict=True):
        p.grad = grad
    opt.step()


@pytest.mark.parametrize("how", ["keyword", "variable"])
def test_steps_change_over_and_keep_their_state(how, device, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "background" if how == "variable" else "0")
    params = make_params(dtype=torch.float32, device=device)
    copies = clone_params(params)
    opt = co.AdamW(params, lr=0.1, compile="background" if how == "keyword" else None)
    reference = torch.optim.AdamW(copies, lr=0.1)
    for number in range(6):
        with kernels_arrive(lambda number=number: number >= 3):
            step(opt, params, number)
        step(reference, copies, number)
        assert opt.compiled == (number >= 3)
        assert_matches(opt, reference)
    assert_ran_compiled(opt)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("how", ["prepare", "capture"])
def test_preparing_and_capturing_wait(how, steps_before, device):
    params = make_params(dtype=torch.float32, device=device)
    opt = co.AdamW(params, compile="background")
    with kernels_arrive(lambda: False):
        for number in range(steps_before):
            step(opt, params, number)
        assert not opt.compiled
        if how == "prepare":
            opt.prepare()
        else:  # what `capture_step` asks before it records
            engine, inputs = opt._engine_and_inputs()
            engine.fingerprint(inputs)
        step(opt, params, steps_before)
    assert_ran_compiled(opt)


def test_other_settings_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="background"):
        co.SGD(make_params(), compile="later")
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "later")
    with pytest.raises(ValueError, match="0, 1 or background"):
        co.SGD(make_params())
