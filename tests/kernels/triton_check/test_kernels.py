"""The CUDA kernels give the eager path's results, and pass every check of a launch."""

import pytest
import torch

from tests.kernels.triton_check.cases import CASES, SAMPLE, compare
from tests.support import make_grads, make_params
from tests.table import BY_NAME, MAIN, over, worker_group

pytestmark = pytest.mark.slow
with_adamw = worker_group(BY_NAME["adamw"])
VIEW_SHAPES = [(2, 1024), (1030,), (3, 700), (1024,), (5,)]


@over(SAMPLE, exhaustive=MAIN)
def test_main_configuration(config):
    compare(CASES[config.name])


@with_adamw
def test_clipping_and_skipping():
    def train(config, opt, params):
        for seed in range(4):
            grads = make_grads(params, seed, missing=[seed])
            if seed == 2:
                grads[1][-1, -1] = torch.inf
            config.step(opt, params, grads)

    ours, eager, _ = compare(CASES["adamw+clip+skip"], train=train)
    assert ours.skipped_steps == eager.skipped_steps == 1
    torch.testing.assert_close(ours.grad_norm, eager.grad_norm, rtol=1e-5, atol=0)


@with_adamw
def test_stochastic_rounding_to_bfloat16():
    ours, eager, _ = compare(CASES["adamw+bf16-stochastic"])
    # The dtype's tolerance would let any way of rounding pass.
    found, wanted = (opt.param_groups[0]["params"][0] for opt in (ours, eager))
    assert (found == wanted).float().mean() > 0.99


@with_adamw
@pytest.mark.parametrize("name", ["adamw+16-bits", "adamw+8-bits", "adamw+average+norms"])
def test_other_kinds_of_state(name):
    compare(CASES[name])


@over(["adafactor"])
def test_sums_that_span_tiles(config):
    shapes = [(2, 4200), (600, 32)]
    *_, launches = compare(CASES[config.name], shapes)
    assert any("parts" in launch.source.text for launch in launches)


def shifted(tensor, elements):
    """A copy that starts this far into its storage. No tensor covers the rest of that."""
    storage = torch.UntypedStorage((tensor.numel() + 8) * tensor.itemsize)
    return tensor.new_empty(0).set_(storage, elements, tensor.shape).copy_(tensor.detach())


def misaligned_params(shapes, dtype):
    params = make_params(shapes, dtype)
    return [torch.nn.Parameter(shifted(p, index % 4)) for index, p in enumerate(params)]


def train_on_misaligned_grads(config, opt, params):
    for seed in range(3):
        for index, (p, g) in enumerate(zip(params, make_grads(params, seed), strict=True)):
            p.grad = shifted(g, (index + seed) % 3)
        opt.step()


@with_adamw
def test_misaligned_weights_and_gradients():
    compare(CASES["adamw"], VIEW_SHAPES, misaligned_params, train_on_misaligned_grads)
