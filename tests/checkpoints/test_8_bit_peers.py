"""The 8-bit checkpoints of bitsandbytes and torchao open; see tests/data/README.md."""

import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import SAVED, widened
from tests.checkpoints.opening import start, step, widths
from tests.engine.models import refused
from tests.support import assert_identical, params_of

PEERS = SAVED.with_name("peers")

PEER_SHAPES = [(32, 136), (33, 130), (7,)]


def saved_by(peer):
    if peer == "torchao":  # its tensor subclass must be known to torch.load
        pytest.importorskip("torchao.optim")
    return torch.load(PEERS / f"{peer}.pt")


@widths
@pytest.mark.parametrize("peer", ["bitsandbytes", "torchao"])
def test_a_peers_run_goes_on(peer, bits):
    model, opt = start(co.AdamW, PEER_SHAPES, state_bits=bits)
    opt.load_state_dict(saved_by(peer))
    for p in model:
        p.data.zero_()
    step(opt)
    for p, expected in zip(model, torch.load(PEERS / f"{peer}-next-step.pt"), strict=True):
        # torchao has rounded a few second moments to 0, and its own step there is a leap.
        errors = (p - expected).abs() / expected.abs().clamp(min=0.01)
        assert errors.max() < 0.001 if bits == 32 else errors.mean() < 0.01
        assert opt.state[p]["step"] == 4
        assert all(key.startswith(("exp_avg", "step", "rounding")) for key in opt.state[p])


def test_adam_goes_on_with_the_decoupled_decay_of_bitsandbytes():
    runs = [start(cls, PEER_SHAPES) for cls in (co.Adam, co.AdamW)]
    for _, opt in runs:
        opt.load_state_dict(saved_by("bitsandbytes"))
        assert opt.param_groups[0]["weight_decay"] > 0
        step(opt)
    assert_identical(*(params_of(opt) for _, opt in runs))


def test_bitsandbytes_earlier_layout_opens_and_a_damaged_one_is_refused():
    saved = saved_by("bitsandbytes")
    for entry in saved["state"].values():
        entry.update(entry.pop("__bnb_optimizer_quant_state__"))
    first, second = (start(co.AdamW, PEER_SHAPES)[1] for _ in range(2))
    first.load_state_dict(saved)
    second.load_state_dict(saved_by("bitsandbytes"))
    assert_identical(widened(first), widened(second))
    saved["state"][1]["absmax2"] = saved["state"][1]["absmax2"][1:]
    with refused(first, ValueError, "'exp_avg_sq' has no table and scales"):
        first.load_state_dict(saved)
    with refused(lion := start(co.Lion, PEER_SHAPES)[1], ValueError, "from bitsandbytes"):
        lion.load_state_dict(saved_by("bitsandbytes"))
