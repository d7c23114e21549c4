"""Edits of `optimizer.state` do what they do in torch.optim."""

import collections
import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import compiled_optim as co
from compiled_optim.engine.storage.memory import _buffer_of
from tests.checkpoints.files import through_file
from tests.engine.models import large_shape, mixed_params, refused
from tests.support import (
    assert_identical,
    assert_matches,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    params_of,
    run_steps,
    set_grads,
    snapshot,
)
from tests.table import MAIN, STATE_KINDS, over


def swap(opt, p, q, key):
    opt.state[p], opt.state[q] = opt.state[q], opt.state[p]


def swap_one(opt, p, q, key):
    opt.state[p][key], opt.state[q][key] = opt.state[q][key], opt.state[p][key]


EDITS = {
    "zero": lambda opt, p, q, key: opt.state[p][key].zero_(),
    "replace": lambda opt, p, q, key: opt.state[p].update({key: torch.ones_like(p)}),
    "replace-data": lambda opt, p, q, key: setattr(opt.state[p][key], "data", torch.ones_like(p)),
    "share-memory": lambda opt, p, q, key: opt.state[p][key].share_memory_(),
    "delete-entry": lambda opt, p, q, key: opt.state.pop(p),
    "empty-entry": lambda opt, p, q, key: opt.state[p].clear(),
    "clear": lambda opt, p, q, key: opt.state.clear(),
    "new-state": lambda opt, p, q, key: setattr(opt, "state", collections.defaultdict(dict)),
    "own-key": lambda opt, p, q, key: opt.state[p].update(note=torch.tensor(3.0)),
    "swap": swap,
    "swap-one": swap_one,
}
MOMENTS = {"sgd": "momentum_buffer", "adamw": "exp_avg"}


@over(MOMENTS)
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_edits_take_effect(config, device, edit, large):
    runs = []
    for build in (config.build, config.build_torch):
        params = make_params([large_shape(device) if large else (5, 3)] * 2, device=device)
        opt = build(params)
        run_steps(config, opt, params, [1, 2])
        edit(opt, *params, MOMENTS[config.name])
        run_steps(config, opt, params, [3, 5])
        runs.append(opt)
    assert_matches(*runs)


@over(["adamw"])
@both_modes
@pytest.mark.parametrize("edited", ["state", "weight"])
def test_one_edit_through_data_among_many_tensors_is_seen_at_once(config, device, compile, edited):
    runs = []
    for build in (lambda params: config.build(params, compile), config.build_torch):
        params = make_params([(3, 3)] * 200, torch.float32, device)
        opt = build(params)
        for p in params[100:103]:
            run_steps(config, opt, params, [1])
            if edited == "state":
                opt.state[p]["exp_avg"].data = torch.ones_like(p)
            else:
                p.data = p.data.t()
            run_steps(config, opt, params, [3])
        runs.append(opt)
    assert_matches(*runs)


@over(["adamw"])
@pytest.mark.parametrize("count", [7, torch.tensor(7.0)], ids=["number", "tensor"])
def test_setting_the_step_count(config, device, count):
    params = make_params(device=device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    opt.state[params[0]]["step"] = count
    run_steps(config, opt, params, [1])
    assert [opt.state[p]["step"] for p in params[:2]] == [8, 2]


@over(["adagrad-decay-maximize", "lamb", "rescale-adam", "sgdlars"])
def test_deleted_state_starts_afresh(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1, 3])
    opt.state.clear()
    others = [torch.nn.Parameter(p.detach().clone()) for p in params]
    fresh = config.build(others)
    run_steps(config, opt, params, [1, 3])
    run_steps(config, fresh, others, [1, 3])
    assert_identical(snapshot(opt), snapshot(fresh))


@over(["adamw"])
def test_a_replaced_tensor_keeps_its_values_and_can_be_put_back(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    held = {p: opt.state.pop(p) for p in params}
    expected = [held[p]["exp_avg"].clone() for p in params]
    run_steps(config, opt, params, [3])
    opt.state.update(held)
    opt.prepare()
    assert_identical([opt.state[p]["exp_avg"] for p in params], expected)


@over(["adamw"])
def test_state_of_the_wrong_shape_is_refused(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    opt.state[params[0]]["exp_avg"] = torch.ones(3, device=device)
    with refused(opt, ValueError, "'exp_avg' of parameter 0"):
        opt.step()


@over(["adamw"])
def test_state_replaced_by_its_own_transpose(config, device):
    (p,) = params = make_params([(5, 5)], device=device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    turned = opt.state[p]["exp_avg"] = opt.state[p]["exp_avg"].t()
    expected = turned.clone()
    opt.prepare()
    assert_identical(opt.state[p]["exp_avg"], expected)


@over(["adamw", "lars-adamw"])
def test_offloading_frees_the_memory_and_loses_nothing(config, device):
    def move(opt, to):
        for p in params_of(opt):
            p.data = p.data.to(to, copy=True)
            opt.state[p] = {key: value.to(to, copy=True) for key, value in opt.state[p].items()}

    opt, undisturbed = (config.build(mixed_params(device)) for _ in range(2))
    for each in (opt, undisturbed):
        run_steps(config, each, params_of(each), [1])
    buffers = [t for p in params_of(opt) for t in (p, *opt.state[p].values())]
    buffers += filter(torch.is_tensor, list(map(_buffer_of, buffers)))
    memory = [StorageWeakRef(buffer.untyped_storage()) for buffer in buffers]
    del buffers

    opt.release_buffers()
    move(opt, "cpu")
    assert memory and all(storage.expired() for storage in memory)
    move(opt, device)
    for each in (opt, undisturbed):
        run_steps(config, each, params_of(each), [2, 3])
    assert_identical(snapshot(opt), snapshot(undisturbed))


def held_over_a_rebuild(opt, a, b):
    held = opt.state[a]["exp_avg"]
    opt.add_param_group({"params": [torch.zeros_like(a)]})
    opt.step()
    held.zero_()


SUBTLE_EDITS = {
    "held-over-a-rebuild": held_over_a_rebuild,
    "restrided": lambda opt, a, b: setattr(m := opt.state[a]["exp_avg"], "data", m.data.t()),
    "moved-to-another": lambda opt, a, b: opt.state.update({b: opt.state.pop(a)}),
}


@over(["adamw"])
@both_modes
@pytest.mark.parametrize("edit", SUBTLE_EDITS.values(), ids=SUBTLE_EDITS)
def test_edits_that_keep_every_address(config, device, compile, edit):
    runs = []
    for build in (lambda params: config.build(params, compile), config.build_torch):
        params = make_params([(4, 4)] * 2, torch.float32, device)
        opt = build(params)
        run_steps(config, opt, params[:1], [1, 3, 5])
        edit(opt, *params)
        run_steps(config, opt, params, [1, 3])
        runs.append(opt)
    assert_matches(*runs)


@over(STATE_KINDS, exhaustive=MAIN)
@pytest.mark.parametrize("prepared", [False, True])
def test_a_wrappers_own_state_comes_back_from_a_checkpoint(config, prepared):
    params = make_params()
    opt = config.build(params)
    run_steps(config, opt, params[1:], [1])
    own = {"slow": torch.ones(3), "count": 2, "name": "x", "unset": None, "past": [torch.ones(2)]}
    # The first parameter has had no update.
    for p in params[:2]:
        opt.state[p].update(own)
    opt.state.update({"epoch": 3, 1000: "x", "best": {"loss": torch.tensor(0.5)}})
    saved = through_file(opt.state_dict())
    others = clone_params(params)
    resumed = config.build(others)
    if prepared:
        resumed.prepare()
    resumed.load_state_dict(saved)
    for each, tensors in ((opt, params), (resumed, others)):
        run_steps(config, each, tensors, [3])
    assert_identical(others, params)
    for p in others[:2]:
        assert repr({key: resumed.state[p][key] for key in own}) == repr(own)
    assert [resumed.state[key] for key in ("epoch", 1000, "best")] == [3, "x", {"loss": 0.5}]


@pytest.mark.xdist_group("Adam")
@pytest.mark.parametrize("count_shape", [(), (1,)])
def test_state_in_shared_memory_is_updated_there(count_shape, tracked):
    params = make_params([(4, 4)] * 2, torch.float32)
    opt = co.AdamW(params, compile=tracked)
    for p in params:
        moments = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
        entry = {"step": torch.zeros(count_shape), **moments}
        opt.state[p] = {key: value.share_memory_() for key, value in entry.items()}
    held = [dict(opt.state[p]) for p in params]
    set_grads(params, make_grads(params, 0))
    opt.step()
    opt.step()
    opt.release_buffers()
    opt.step()
    for p, entry in zip(params, held, strict=True):
        assert all(opt.state[p][key] is value and value.is_shared() for key, value in entry.items())
        assert entry["step"] == 3
        torch.testing.assert_close(entry["exp_avg"], p.grad * (1 - 0.9**3))


def test_shared_state_that_must_be_copied_is_not_unshared_in_silence():
    (p,) = make_params([(4, 4)], torch.float32)
    p.grad, opt = torch.ones_like(p), co.SGD([p], momentum=0.5, compile=False)
    opt.state[p]["momentum_buffer"] = torch.ones(4, 4, dtype=torch.float64).share_memory_()
    with pytest.warns(UserWarning, match="'momentum_buffer' of parameter 0 .* shared memory"):
        opt.step()
    assert (opt.state[p]["momentum_buffer"] == 1.5).all()


@pytest.mark.usefixtures("large_from_1024")
@pytest.mark.parametrize("shape", [(4, 4), (40, 33)], ids=["small", "large"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.xdist_group("Adam")
def test_a_parameter_swapped_out_of_its_group_is_freed_by_the_next_step(
    shape, in_backward, tracked
):
    opt = co.AdamW(make_params([shape, shape], torch.float32), compile=tracked)
    params = opt.param_groups[0]["params"]
    if in_backward:
        co.step_in_backward(opt)

    def step():
        sum(p.sum() for p in params).backward()
        if not in_backward:
            opt.step()

    step()
    step()
    gc.disable()
    try:
        old = weakref.ref(params[0])
        memory = [StorageWeakRef(t.untyped_storage()) for t in (old(), *opt.state[old()].values())]
        del opt.state[params[0]]
        params[0] = torch.zeros(shape, requires_grad=True)
        step()
        assert old() is None and all(storage.expired() for storage in memory)
    finally:
        gc.enable()
    assert [opt.state[p]["step"] for p in params] == [1, 3]
