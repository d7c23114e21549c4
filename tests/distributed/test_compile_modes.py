"""Ranks never run different arithmetic in silence."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from compiled_optim.kernels import loader
from compiled_optim.kernels.build_queue import CompileError
from compiled_optim.kernels.store import warn_once
from tests.distributed.ranks import ON_RANKS
from tests.kernels.gate import kernels_arrive
from tests.support import assert_ran_compiled

pytestmark = ON_RANKS
STEPS = 45


def make(name, compile):
    """Decisions last as long as the process group, so each test has a class of its own."""
    p = torch.nn.Parameter(torch.zeros(5))
    p.grad = torch.ones(5)
    return p, type(name, (co.SGD,), {})([p], lr=1.0, compile=compile)


def train(p, opt, ready_at, before_step=lambda number: None):
    """Whether each step ran compiled, and the warnings."""
    compiled = []
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with kernels_arrive(lambda: len(compiled) >= ready_at):
            for number in range(STEPS):
                before_step(number)
                dist.barrier()
                opt.step()
                compiled.append(opt.compiled)
                dist.barrier()
    assert (p == -STEPS).all()
    if compiled[-1]:
        assert_ran_compiled(opt)
    return compiled, [str(warning.message) for warning in caught]


def failing(name):
    """Rank 1 cannot compile: `order` knows that at once, and `load` only after a build."""
    broken = mock.patch.object(loader, name, side_effect=CompileError("no compiler"))
    return broken if dist.get_rank() == 1 else contextlib.nullcontext()


def change_over(action):
    p, opt = make(action, "background")

    def on_one_rank(number):
        if dist.get_rank() == 0 and number == 3:
            opt.release_buffers()
            getattr(opt, action)()

    return train(p, opt, (2, 20)[dist.get_rank()], on_one_rank)


@pytest.mark.parametrize(("action", "earliest"), [("explain", 20), ("prepare", 3)])
def test_ranks_change_over_at_the_same_step_whatever_one_of_them_does(ranks, action, earliest):
    (compiled, said), other = ranks.run(change_over, action)
    assert (compiled, said) == other and not said
    assert compiled == sorted(compiled) and earliest <= compiled.index(True) <= earliest + 17


def one_cannot(name, compile):
    with failing(name):
        return train(*make(f"{name}{compile}", compile), ready_at=2)


@pytest.mark.parametrize(
    ("name", "compile"),
    [("start_building", None), ("start_building", "background"), ("load", "background")],
)
def test_all_run_eagerly_if_one_cannot_compile(ranks, name, compile):
    for compiled, (message,) in ranks.run(one_cannot, name, compile):
        assert not any(compiled) and "runs eagerly" in message and "no compiler" in message


def fail_after_the_other_has_stepped():
    p, opt = make("Late", None)
    if dist.get_rank() == 0:
        opt.step()
        assert_ran_compiled(opt)
    dist.barrier()
    if dist.get_rank() == 1:
        with failing("load"), pytest.raises(RuntimeError, match="Other ranks run compiled"):
            opt.step()
        assert not p.any()


def test_a_rank_that_fails_too_late_raises(ranks):
    ranks.run(fail_after_the_other_has_stepped)
