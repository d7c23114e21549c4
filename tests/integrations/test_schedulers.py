"""Every scheduler that torch has: beside torch's optimizer, and across a checkpoint."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from tests.integrations.common import transfer
from tests.support import assert_identical, assert_matches, make_grads, make_params, snapshot
from tests.table import BY_NAME, MAIN, over

# A scheduler warns if it has not seen the optimizer's step.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEPS, PAUSE = 8, 3
SHAPES = [(5, 3), (7,)]
SCHEDULERS = {
    lrs.LambdaLR: lambda opt: dict(lr_lambda=lambda step: step / STEPS),
    lrs.MultiplicativeLR: lambda opt: dict(lr_lambda=lambda step: 0.8),
    lrs.StepLR: lambda opt: dict(step_size=2),
    lrs.MultiStepLR: lambda opt: dict(milestones=[2, 5]),
    lrs.ConstantLR: lambda opt: dict(total_iters=5),
    lrs.LinearLR: lambda opt: dict(total_iters=5),
    lrs.ExponentialLR: lambda opt: dict(gamma=0.8),
    lrs.PolynomialLR: lambda opt: dict(total_iters=6, power=2),
    lrs.CosineAnnealingLR: lambda opt: dict(T_max=6),
    lrs.CosineAnnealingWarmRestarts: lambda opt: dict(T_0=2, T_mult=2),
    lrs.ReduceLROnPlateau: lambda opt: dict(patience=1),
    lrs.CyclicLR: lambda opt: dict(base_lr=0.001, max_lr=0.05, step_size_up=2),
    lrs.OneCycleLR: lambda opt: dict(max_lr=0.05, total_steps=STEPS + 1),
    lrs.SequentialLR: lambda opt: dict(schedulers=two_schedulers(opt), milestones=[4]),
    lrs.ChainedScheduler: lambda opt: dict(schedulers=two_schedulers(opt)),
    SWALR: lambda opt: dict(swa_lr=0.05, anneal_epochs=5),
}


def two_schedulers(opt):
    return [lrs.LinearLR(opt, total_iters=4), lrs.ExponentialLR(opt, 0.8)]


class Run:
    def __init__(self, config, build, kind, tensor_lr=False, **arguments):
        self.config, self.params = config, make_params(SHAPES)
        groups = config.groups(self.params)
        for group in groups if tensor_lr else ():
            group["lr"] = torch.tensor(group.get("lr", config.options["lr"]), dtype=torch.float64)
        self.opt = build(groups)
        self.scheduler = kind(optimizer=self.opt, **SCHEDULERS[kind](self.opt), **arguments)
        self.parts = [nn.ParameterList(self.params), self.opt, self.scheduler]
        self.lrs = []

    def train(self, steps):
        for step in steps:
            self.lrs.append(float(self.opt.param_groups[0]["lr"]))
            self.config.step(self.opt, self.params, make_grads(self.params, step))
            if isinstance(self.scheduler, lrs.ReduceLROnPlateau):
                self.scheduler.step(1.0)
            else:
                self.scheduler.step()
        return self


def assert_resumes(start):
    resumed = start()
    transfer(start().train(range(PAUSE)).parts, resumed.parts)
    resumed.train(range(PAUSE, STEPS))
    assert_identical(snapshot(resumed.opt), snapshot(start().train(range(STEPS)).opt))


def test_the_list_is_complete():
    public = {getattr(lrs, name) for name in lrs.__all__}
    assert public - {lrs.LRScheduler} == set(SCHEDULERS) - {SWALR}


@pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("kind", SCHEDULERS, ids=lambda kind: kind.__name__)
def test_a_scheduler_acts_as_on_torch_and_resumes(kind, name, tensor_lr):
    config = BY_NAME[name]
    ours = Run(config, config.build, kind, tensor_lr).train(range(STEPS))
    theirs = Run(config, config.build_torch, kind, tensor_lr).train(range(STEPS))
    assert ours.lrs == theirs.lrs
    assert len(set(ours.lrs)) > 1
    assert_matches(ours.opt, theirs.opt)
    assert_resumes(lambda: Run(config, config.build, kind, tensor_lr))


@over(MAIN)
def test_every_optimizer_follows_one_cycle_and_resumes(config):
    defaults = config.build(make_params(SHAPES)).defaults
    cycle = dict(cycle_momentum="betas" in defaults or "momentum" in defaults)
    ours = Run(config, config.build, lrs.OneCycleLR, **cycle)
    params = make_params(SHAPES)
    oracle = config.build_oracle(config.groups(params))
    for step in range(STEPS):
        for group, source in zip(oracle.param_groups, ours.opt.param_groups, strict=True):
            group.update({key: source[key] for key in ("lr", "betas", "momentum") if key in source})
        config.step(oracle, params, make_grads(params, step))
        ours.train([step])
    assert_matches(ours.opt, oracle)
    assert_resumes(lambda: Run(config, config.build, lrs.OneCycleLR, **cycle))
