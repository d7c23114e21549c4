"""A CUDA step makes few launches, and moves the weights 128 bits at a time."""

import pytest

from compiled_optim.backends import kernels
from compiled_optim.bench.shapes import SHAPE_SETS
from tests.table import worker_group
from tests.triton_check import simulation
from tests.triton_check.cases import CASES
from tests.triton_check.counting import count, untouched_params
from tests.triton_check.ptx import element_widths


def case(name, *values):
    return pytest.param(CASES[name], *values, id=name, marks=worker_group(CASES[name].config))


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
@pytest.mark.parametrize(("case", "limit"), [case("adamw", 6), case("lamb+clip", 14)])
def test_launches_of_a_model(case, limit, model):
    launches = count(case, SHAPE_SETS[model]())
    assert launches.triton
    assert launches.total <= limit, launches.others


@pytest.mark.parametrize("case", [case("adamw"), case("lamb+clip"), case("sparse-lamb")])
def test_launches_do_not_grow_with_the_tensors(case):
    few, many = (count(case, [(40, 48), (48,)] * pairs) for pairs in (5, 500))
    assert few.triton
    assert (len(few.triton), few.others) == (len(many.triton), many.others)


@pytest.mark.parametrize(
    "case",
    [
        case(name)
        for name in (
            "adamw",
            "adamw+bf16-stochastic",
            "lamb+clip",
            "sparse-lamb",
            "agc-sgd",
            "adalite",
        )
    ],
)
def test_every_pass_over_the_weights_moves_128_bits_at_a_time(case):
    config, dtype, extras = case
    with simulation.dry() as launches:
        params = untouched_params([(64, 48), (48, 768)], dtype)
        config.step(config.build(params, True, **extras), params, [p.detach() for p in params])
        loaded = dict(kernels._loaded)
    assert launches
    passes = [element_widths(need.source, kernel.entry) for need, kernel in loaded.items()]
    assert any(argument.is_written for widths in passes for argument in widths)
    for widths in passes:
        assert widths == {argument: {128} for argument in widths}
