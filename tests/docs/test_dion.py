"""The example of Dion trains, and follows a plain loop."""

import pytest
import torch

from tests.docs.test_examples import load
from tests.support import clone_params, make_grads, make_params, set_grads

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.slow
def test_dion_fits_a_line(capsys):
    load("dion", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 20


def test_dion_matches_a_float64_loop():
    params = make_params([(12, 4), (12, 4), (6, 9)])
    opt = load("dion")["Dion"](params, weight_decay=0, rank_fraction=0.5)
    expected = clone_params(params)
    set_grads(params, [torch.zeros_like(p) for p in params])
    opt.step()  # it moves nothing, and shows where each Q starts
    bases, momenta = [opt.state[p]["Q"].clone() for p in params], [0] * len(params)
    for step in range(5):
        set_grads(params, make_grads(params, step))
        opt.step()
        for i, (weight, param) in enumerate(zip(expected, params, strict=True)):
            b = momenta[i] + param.grad
            p = torch.linalg.qr(b @ bases[i]).Q
            r = b.T @ p
            momenta[i], bases[i] = b - 0.05 * p @ r.T, r / r.norm(dim=0)
            weight.data -= 0.01 * (len(b) / len(r)) ** 0.5 * p @ bases[i].T
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-7)
