"""Same call, same numbers as the original implementations."""

from dataclasses import replace

from tests.optimizers.trajectories import CASES, assert_follows_record, initial_params
from tests.support import both_modes
from tests.table import over


def replay(config, device, compile):
    params = initial_params(device)
    opt = config.build(params, compile)
    assert_follows_record(config, opt, params)
    assert opt.compiled == compile


@both_modes
@over(CASES)
def test_every_recorded_case(config, device, compile):
    replay(config, device, compile)


@both_modes
@over(replace(config, foreign=True) for config in CASES if config.wrappers)
def test_wrappers_around_torch_optim(config, device, compile):
    replay(config, device, compile)


@both_modes
@over(replace(case, optimizer="Lamb") for case in CASES if case.name == "lamb-decay-clamp")
def test_lamb_is_sparse_lamb_without_sparse_groups(config, device, compile):
    replay(config, device, compile)


@both_modes
@over(
    replace(case, optimizer="SGDLARS", options=case.options | case.wrappers[0][1], wrappers=())
    for case in CASES
    if case.name in ("larc-sgd", "lars-sgd")
)
def test_sgdlars_is_lars_around_sgd(config, device, compile):
    replay(config, device, compile)
