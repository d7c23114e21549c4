"""No precision or width of state makes a step far longer than float32's."""

import pytest
import torch

from compiled_optim.compiler.precision import PRECISIONS, STATE_BITS
from tests.table import BY_NAME, MAIN, over

# Just large enough to be narrowed.
SHAPE = (64, 64)
DECADES = (-8, -3, 2, 6)
STEPS = 8
# Each precision meets each width, in turns on bf16 and fp16. With "native" and no width it must be
# bf16: fp16 is then torch's arithmetic, whose second moments leave its range.
FORMS = [
    (torch.float32, None, 16),
    (torch.float32, None, 8),
    *(
        ((torch.bfloat16, torch.float16)[(i + j) % 2], precision, bits)
        for i, precision in enumerate(PRECISIONS)
        for j, bits in enumerate((None, *STATE_BITS))
    ),
]


def gradients(dtype, decades, steps):
    """For each step, a steady and a noisy gradient of each size, as `dtype` holds them."""
    generator = torch.Generator().manual_seed(0)
    most = torch.finfo(dtype).max
    steady = torch.randn(SHAPE, generator=generator)
    for _ in range(steps):
        noisy = torch.randn(SHAPE, generator=generator)
        sized = (g * 10.0**decade for decade in decades for g in (steady, noisy))
        yield [g.clamp(-most, most).to(dtype) for g in sized]


def longest_steps(config, dtype, grads, **extras):
    """For each gradient, the most that any element has moved in one step."""
    params = [torch.nn.Parameter(torch.full(SHAPE, 2.0**-3, dtype=dtype)) for _ in grads[0]]
    opt = config.build(params, **extras)
    longest = torch.zeros(len(params))
    for step in grads:
        before = torch.stack(params).detach().float()
        config.step(opt, params, step)
        after = torch.stack(params).detach().float()
        # The weight's own spacing is no part of the step.
        moved = (after - before).abs() - torch.finfo(dtype).eps * after.abs()
        longest = torch.maximum(longest, moved.amax((1, 2)))
    return longest


@pytest.mark.slow
@over(MAIN)
def test_no_step_is_ten_times_float32s(config):
    grads = {dtype: [*gradients(dtype, DECADES, STEPS)] for dtype, *_ in FORMS}
    expected = {dtype: longest_steps(config, torch.float32, grads[dtype]) for dtype in grads}
    for dtype, precision, bits in FORMS:
        found = longest_steps(config, dtype, grads[dtype], precision=precision, state_bits=bits)
        # Where float32 itself takes a weight out of the dtype's range, nothing can follow it.
        fits = expected[dtype] * STEPS < torch.finfo(dtype).max
        assert (found <= 10 * expected[dtype])[fits].all(), (
            dtype,
            precision,
            bits,
            found / expected[dtype],
        )


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 16), (torch.float32, 8), (torch.bfloat16, None)]
)
def test_centered_rmsprop_does_not_divide_by_a_variance_lost_in_rounding(dtype, bits):
    config = BY_NAME["rmsprop"]
    options = dict(lr=1e-4, alpha=0.9, momentum=0, weight_decay=0)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(100, 1, *SHAPE, generator=generator)
    grads = (1 + 0.03 * noise).to(dtype)
    expected = longest_steps(config, torch.float32, grads, **options)
    assert longest_steps(config, dtype, grads, state_bits=bits, **options) < 2 * expected
