"""Drawn models, groups, missing gradients and schedules, against the oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.optimizers.sizes import shrink_thresholds, threshold_shapes, tile_shapes
from tests.support import Pair, both_modes, make_grads, make_params
from tests.table import MAIN, STEP_KINDS, TABLE, TILINGS, over

LAYOUTS = ["contiguous", "reversed", "transposed", "channels_last"]
ODD_SHAPES = [(), (1,), (0,), (0, 3), (3, 0), (1, 1), (1, 5), (5, 1), (2, 0, 2), (3, 1, 1)]
ODD_SHAPES += [(1, 4, 1), (4, 1, 1, 1), (1, 3, 2, 2), (3, 2, 1, 2), (2, 3, 2, 1, 4)]

shapes = st.one_of(
    st.lists(st.integers(1, 5), max_size=5).map(tuple),
    st.sampled_from(ODD_SHAPES),
    st.sampled_from(tile_shapes()),
    st.sampled_from(threshold_shapes(1024) + threshold_shapes(2048)),
)
layouts = st.sampled_from(LAYOUTS)
rates = st.sampled_from([0.01, 0.0, 1e-4, 0.05, 0.2])
schedule_values = st.fixed_dictionaries(
    {"lr": rates},
    optional={
        "betas": st.tuples(st.floats(0, 0.95), st.floats(0.5, 0.999)),
        "momentum": st.floats(0.1, 0.95),
        "weight_decay": st.floats(0.01, 0.3),
        "decay": st.floats(0.01, 0.3),
        "eps": st.floats(1e-8, 1e-3),
    },
)


def laid_out(x, layout):
    """The same values in another memory order."""
    dims = list(range(x.dim()))
    order = {
        "contiguous": dims,
        "reversed": dims[::-1],
        "transposed": dims[:-2] + dims[-2:][::-1],
        "channels_last": dims[:1] + dims[2:] + dims[1:2],
    }[layout]
    return x.permute(order).contiguous().permute([order.index(dim) for dim in dims])


def params_in(layouts, shapes, device):
    values = zip(make_params(shapes, device=device), layouts, strict=True)
    return [torch.nn.Parameter(laid_out(p.detach(), layout)) for p, layout in values]


def strides(params):
    """Those that matter: any stride will do for a dimension of size 1 or an empty tensor."""
    return [
        [stride for size, stride in zip(p.shape, p.stride(), strict=True) if size > 1]
        for p in params
        if p.numel()
    ]


def is_free(group, key, value):
    """A zero or a flag may select another kernel; what is in use is free to change."""
    old = group.get(key)
    is_alike = isinstance(old, tuple) == isinstance(value, tuple)  # Adafactor's eps is a pair
    is_alike = is_alike and (not isinstance(old, tuple) or len(old) == len(value))
    return key == "lr" or (is_alike and old not in (None, 0, True))


def without_soap(configs):
    """Random shapes give it gradients of low rank, whose other eigenvectors rounding decides."""
    return [config for config in configs if config.optimizer != "SOAP"]


def reschedule(pair, index, values):
    for opt in (pair.ours, pair.oracle):
        for group in opt.param_groups if pair.config.has_one_rate else [opt.param_groups[index]]:
            group.update(
                {key: value for key, value in values.items() if is_free(group, key, value)}
            )


@pytest.mark.slow
@both_modes
@over(without_soap(STEP_KINDS + TILINGS), exhaustive=without_soap(TABLE))
@settings(max_examples=12)
@given(data=st.data())
def test_any_model_groups_and_schedule(config, device, compile, monkeypatch, data):
    shrink_thresholds(monkeypatch, device)
    model = data.draw(
        st.lists(st.tuples(shapes, layouts, st.integers(0, 2)), min_size=1, max_size=6)
    )
    model_shapes, model_layouts, labels = zip(*model, strict=True)
    params = params_in(model_layouts, model_shapes, device)
    initial_strides = strides(params)

    def groups(tensors):
        return [
            {"params": [p for p, label in zip(tensors, labels, strict=True) if label == group]}
            | (config.second_group if group == 1 else {})
            for group in sorted(set(labels))
        ]

    pair = Pair(config, params, compile, groups, tolerance=1e-8)
    for step in range(data.draw(st.integers(2, 4), label="steps")):
        index = data.draw(st.integers(0, len(set(labels)) - 1), label="rescheduled group")
        reschedule(pair, index, data.draw(schedule_values))
        missing = data.draw(st.sets(st.integers(0, len(params) - 1), max_size=2), label="missing")
        grads = make_grads(params, step, missing)
        if layout := data.draw(st.none() | layouts, label="layout of the gradients"):
            grads = [g if g is None else laid_out(g, layout) for g in grads]
        pair.step(grads, loss=data.draw(st.sampled_from([0.5, 0.3, 2.0, 0.1]), label="loss"))
    assert strides(params) == initial_strides


@pytest.mark.slow
@both_modes
@over(MAIN, exhaustive=TABLE)
def test_every_odd_shape_and_layout(config, device, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    ranks = [(5, 3), (4, 3, 2), (4, 3, 2, 5), (2, 3, 4, 2, 3), (40, 33), (9, 11, 13), (9, 7, 5, 4)]
    model = [(shape, "contiguous") for shape in ODD_SHAPES]
    model += [(shape, layout) for shape in ranks for layout in LAYOUTS]
    model_shapes, model_layouts = zip(*model, strict=True)
    params = params_in(model_layouts, model_shapes, device)
    initial_strides = strides(params)
    pair = Pair(config, params, compile)
    pair.run(range(3))
    pair.step([laid_out(g, "transposed") for g in make_grads(params, seed=3)])
    assert strides(params) == initial_strides


@both_modes
@over(TABLE)
def test_zero_weights_and_zero_gradients(config, device, compile):
    params = make_params([(4, 3), (5,), (), (2, 2, 2, 2)] * 3, device=device)
    with torch.no_grad():
        for p in params[:8]:
            p.zero_()
    pair = Pair(config, params, compile)
    for step in range(3):
        grads = make_grads(params, step)
        pair.step(grads[:4] + [g * (step == 1) for g in grads[4:]])


@both_modes
@over(STEP_KINDS, exhaustive=TABLE)
def test_steps_without_any_gradient(config, device, compile):
    pair = Pair(config, make_params(device=device), compile)
    for step in (1, 3):
        pair.step([None] * len(pair.params), loss=math.sqrt(step))
        pair.run([step])


@both_modes
@over(STEP_KINDS, exhaustive=TABLE)
def test_group_added_in_mid_run(config, device, compile):
    pair = Pair(config, make_params(device=device), compile)
    pair.run(range(2))
    pair.add_group(make_params([(6, 3), (2,)], device=device, seed=1), **config.second_group)
    pair.run(range(2, 5))


@both_modes
@over(MAIN, exhaustive=TABLE)
def test_one_cycle_schedule(config, device, compile):
    pair = Pair(config, make_params(device=device), compile, config.groups)
    group = pair.oracle.param_groups[0]
    cycle_momentum = "betas" in group or isinstance(group.get("momentum"), float)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=8, cycle_momentum=cycle_momentum)
        for opt in (pair.ours, pair.oracle)
    ]
    for step in range(7):
        pair.step(make_grads(pair.params, step))
        for scheduler in schedulers:
            scheduler.step()


@both_modes
@over(STEP_KINDS, exhaustive=TABLE)
def test_tensor_lr_changed_in_place(config, device, compile):
    pair = Pair(config, make_params(device=device), compile)
    lr = torch.zeros((), dtype=torch.float64, device=device)
    pair.set(lr=lr)
    for step, value in enumerate([0.01, 0.05, 0.0, 0.02]):
        lr.fill_(value)
        pair.step(make_grads(pair.params, step))
    assert pair.ours.param_groups[0]["lr"] is lr
