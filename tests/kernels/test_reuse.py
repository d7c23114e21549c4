"""Kernels depend on the rule, its options, dtype and device, and on nothing else."""

import contextlib

import pytest
import torch
from torch.optim import lr_scheduler

from compiled_optim._torch.private import dynamo_compile_count
from compiled_optim.kernels.loader import kernel_count
from tests.engine.models import large_shape, mixed_params
from tests.support import Pair, assert_identical, make_grads, make_params, run_steps, snapshot
from tests.table import over

COMPILED = ["adamw", "lamb", "sgdlars"]
SCHEDULERS = {
    "one-cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=6),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.0, 0.05, step_size_up=2),
    "through-zero": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step % 3),
}


@contextlib.contextmanager
def compiling_nothing(config, device):
    Pair(config, mixed_params(device, torch.float32), compile=True).run([1])
    before = kernel_count(), dynamo_compile_count()
    yield
    assert (kernel_count(), dynamo_compile_count()) == before


@pytest.mark.slow
@over(COMPILED)
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("form", [float, torch.tensor], ids=["float", "tensor"])
def test_schedulers_are_followed_without_compiling(config, device, schedule, form):
    with compiling_nothing(config, device):
        pair = Pair(config, make_params(dtype=torch.float32, device=device), compile=True)
        (group,) = pair.ours.param_groups
        group["lr"] = form(group["lr"])
        scheduler = schedule(pair.ours)
        for step in range(5):
            scheduled = {key: group[key] for key in ("betas", "momentum") if key in group}
            pair.oracle.param_groups[0].update(scheduled, lr=float(group["lr"]))
            pair.step(make_grads(pair.params, step))
            scheduler.step()


@pytest.mark.slow
@over(COMPILED)
def test_other_models_compile_nothing(config, device):
    rows, width = large_shape(device)
    models = [[()], [(256,)], [(0,), (1, 1)], [(rows, 512)], [(2, rows, 1, width), (3,) * 6]]
    with compiling_nothing(config, device):
        for shapes in models:
            params = make_params(shapes, torch.float32, device)
            pair = Pair(config, params, compile=True)
            pair.run(range(2))
            pair.add_group(make_params([(9, 2)], torch.float32, device), lr=0.003)
            pair.run(range(2, 4))


@pytest.mark.slow
@over(["adamw"])
def test_twenty_optimizers_stay_compiled(config, device):
    with compiling_nothing(config, device):
        models = [make_params([(n, 40)] * n, torch.float32, device) for n in range(1, 21)]
        pairs = [Pair(config, params, compile=True) for params in models]
        for step in range(2):
            for pair in pairs:
                pair.run([step])


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


SURROUNDINGS = {
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "inference-mode": lambda _: torch.inference_mode(),
    "default-device": lambda _: torch.device("meta"),
    "default-dtype": lambda _: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "threads": lambda _: setting(torch.get_num_threads, torch.set_num_threads, 3),
}


def assert_unaffected(config, device, dtype, compile, surroundings):
    results = []
    for around in (surroundings, lambda _: contextlib.nullcontext()):
        params = mixed_params(device, dtype) + make_params([(6,)] * 4, dtype, device)
        opt = config.build(params, compile)
        for step, missing in enumerate([(), (0,), (0,), ()]):
            grads = make_grads(params, step, missing)
            with around(device) if step < 2 else contextlib.nullcontext():
                config.step(opt, params, grads)
        results.append(snapshot(opt))
    assert_identical(*results)


@pytest.mark.slow
@over(["lamb"])
@pytest.mark.parametrize("surroundings", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_surroundings_change_no_result_and_compile_nothing(config, device, surroundings):
    with compiling_nothing(config, device):
        assert_unaffected(config, device, torch.float32, True, surroundings)


@pytest.mark.slow
@over(["sgd", "sparse-lamb", "agc-sgd", "delta-adagrad"])
@pytest.mark.parametrize("name", ["autocast", "inference-mode", "default-device"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_surroundings_change_no_eager_result(config, device, name, dtype):
    assert_unaffected(config, device, dtype, False, SURROUNDINGS[name])


@pytest.mark.slow
@over(["lamb"])
def test_prepare_changes_no_value_and_runs_repeat(config, device):
    results = []
    for prepared in (False, True):
        params = mixed_params(device, torch.float32)
        opt = config.build(params, compile=True)
        if prepared:
            before = snapshot(opt)
            opt.prepare()
            assert_identical(snapshot(opt), before)
        run_steps(config, opt, params, range(4))
        results.append(snapshot(opt))
    assert_identical(*results)
