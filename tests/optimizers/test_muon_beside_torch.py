"""Muon and torch's, whose iteration in bfloat16 allows only a loose comparison."""

import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.support import assert_near, clone_params, make_grads, make_params, set_grads

SHAPES = [(12, 7), (7, 12), (16, 16), (16, 16), (1, 5)]
OPTIONS = dict(lr=0.02, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw")


def train(opt, params, steps):
    for step in steps:
        set_grads(params, make_grads(params, step))
        opt.step()


def loaded(cls, source, params, **extras):
    opt = cls(params, **extras)
    opt.load_state_dict(through_file(source.state_dict()))
    return opt


@pytest.mark.parametrize("way", ["to-torch", "from-torch", "convert"])
def test_a_run_goes_on_in_the_other_class(way, device):
    params = make_params(SHAPES, torch.float32, device)
    if way == "to-torch":
        source = co.Muon(params, compile=False, **OPTIONS)
    else:
        source = torch.optim.Muon(params, **OPTIONS)
    train(source, params, range(4))
    start, others = clone_params(params), clone_params(params)
    if way == "from-torch":
        target = loaded(co.Muon, source, others, compile=False)
    else:
        target = loaded(torch.optim.Muon, source, others)
        target = co.convert(target, compile=False) if way == "convert" else target
    train(source, params, range(4, 8))
    train(target, others, range(4, 8))
    for p, q, first in zip(params, others, start, strict=True):
        assert_near(q - first, p - first, 0.05, "the change")
        buffers = target.state[q]["momentum_buffer"], source.state[p]["momentum_buffer"]
        assert_near(*buffers, 1e-6, "the momentum")


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_iteration_is_in_bf16_on_a_cpu_that_has_it(has_bf16, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    # A rule is traced once in a process, so each case needs options of its own.
    options = dict(ns_coefficients=(3.0, -4.0, 2.0 + has_bf16 / 8), compile=False)
    params, others = (make_params(SHAPES, torch.float32) for _ in range(2))
    train(co.Muon(params, **options), params, range(2))
    train(co.Muon(others, ns_dtype=dtype, **options), others, range(2))
    torch.testing.assert_close(params, others, rtol=0, atol=0)


def test_its_adamw_groups_are_torchs_adamw(device):
    params, others = (make_params([(5, 3), (7,), ()], device=device) for _ in range(2))
    options = dict(lr=0.01, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.2)
    train(
        co.Muon([{"params": params, "use_muon": False, **options}], compile=False), params, range(4)
    )
    train(torch.optim.AdamW(others, **options), others, range(4))
    torch.testing.assert_close(params, others, rtol=0, atol=1e-12)


def test_the_unclamped_scale_shrinks_only_the_steps_of_wide_matrices():
    # torch has this option from 2.14.
    changes = []
    for name in ("original", "spectral_unclamped"):
        params = make_params(SHAPES)
        train(co.Muon(params, weight_decay=0, adjust_lr_fn=name, compile=False), params, range(2))
        changes.append([p - first for p, first in zip(params, make_params(SHAPES), strict=True)])
    for (rows, columns), clamped, unclamped in zip(SHAPES, *changes, strict=True):
        assert_near(unclamped, clamped * min(1, rows / columns) ** 0.5, 1e-3, "the change")
