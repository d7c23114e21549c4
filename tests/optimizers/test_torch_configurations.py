"""Each stand-in on the configurations of torch's own tests."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import compiled_optim as co
from tests.support import (
    SHAPES,
    assert_matches,
    assert_near,
    make_grads,
    make_params,
    set_grads,
    sparse_grad,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torch-configurations")]
NAMES = [
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "LBFGS")
]
MATRICES = [(5, 3), (4, 9), (20, 17)]
# torch 2.16 refuses these. Its earlier releases train with them, so we do too.
STILL_TAKEN = [
    ("ASGD", "lambd", -0.5),
    ("ASGD", "alpha", -0.5),
    ("RMSprop", "alpha", 1.5),
    ("SGD", "dampening", 1.5),
    *(("Rprop", "step_sizes", pair) for pair in [(-2, -1), (-1, 50), (2, 1)]),
]


@pytest.fixture(scope="module")
def configurations(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "configurations.pt"
    command = [sys.executable, "-m", "tests.optimizers.torch_configurations", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    return torch.load(path)


def start(name):
    return make_params(MATRICES if name in ("Muon", "SparseAdam") else SHAPES)


def trained(name, cls, options):
    params = start(name)
    opt = cls(params, **options)
    for step in range(7):
        sparse = name == "SparseAdam"
        set_grads(
            params, [sparse_grad(p, step) for p in params] if sparse else make_grads(params, step)
        )
        opt.step()
    return opt, params


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_torchs_result_also_when_converted(name, configurations):
    theirs = getattr(torch.optim, name)

    def converted(params, **options):
        return co.convert(theirs(params, **options), compile=False)

    assert len(configurations[name]["good"]) > 3
    for options in configurations[name]["good"]:
        reference, expected = trained(name, theirs, options)
        for build in (partial(getattr(co, name), compile=False), converted):
            opt, params = trained(name, build, options)
            assert type(opt) is getattr(co, name) and isinstance(opt, theirs)
            if name == "Muon":  # torch iterates in bfloat16
                for p, q, first in zip(params, expected, start(name), strict=True):
                    assert_near(p - first, q - first, 0.05, f"the change with {options}")
            else:
                # With a float32 tensor as lr, torch rounds its rates to float32.
                rounds = isinstance(options.get("lr"), torch.Tensor)
                assert_matches(opt, reference, 1e-6 if rounds else None)


@pytest.mark.parametrize("name", NAMES)
def test_it_refuses_the_numbers_that_torch_refuses(name, configurations):
    # torch also refuses mixtures of tensors and floats that its kernels lack, and ours have.
    cases = [o for o in configurations[name]["bad"] if o and "tensor" not in repr(o)]
    assert cases
    for options in cases:
        if any((name, *option) in STILL_TAKEN for option in options.items()):
            continue
        with pytest.raises(ValueError, match="|".join(options)):
            getattr(co, name)(start(name), compile=False, **options)


@pytest.mark.parametrize(("name", "key", "value"), STILL_TAKEN, ids=str)
def test_numbers_that_only_newer_torch_refuses_give_its_result(name, key, value):
    def unchecked(params):
        return getattr(torch.optim, name)([{"params": params, key: value}])

    _, expected = trained(name, unchecked, {})
    _, params = trained(name, getattr(co, name), {key: value, "compile": False})
    torch.testing.assert_close(params, expected, equal_nan=True)
