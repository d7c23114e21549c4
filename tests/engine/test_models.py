"""What ordinary models and training loops do to their parameters."""

import copy

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.engine.models import large_shape, loss_of, make_model, mixed_params, refused, train
from tests.support import (
    Pair,
    assert_identical,
    assert_matches,
    make_grads,
    make_params,
    run_steps,
    set_grads,
)
from tests.table import MAIN, STEP_KINDS, TILINGS, over


@over(STEP_KINDS, exhaustive=MAIN)
def test_groups_missing_gradients_and_a_late_group(config, device):
    pair = Pair(config, mixed_params(device), groups=config.groups)
    pair.run(range(3))
    rate = {} if config.has_one_rate else {"lr": 0.003}
    pair.add_group(make_params([(4, 2), large_shape(device)], device=device, seed=1), **rate)
    pair.run(range(3, 6))


@over(STEP_KINDS, exhaustive=MAIN)
def test_empty_and_scalar_tensors(config, device):
    Pair(config, make_params([(0,), (), (0, 3), (3, 0), (2, 2)], device=device)).run(range(3))


@over(["adamw", "sgdlars", "sparse-lamb"])
def test_mixed_dtypes(config, device):
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    params = [make_params([(6, 5)], dtype, device)[0] for dtype in dtypes]
    pair = Pair(config, params, eps=1e-2)
    pair.run(range(3))
    assert [p.dtype for p in params] == dtypes


@over(TILINGS)
def test_strides_are_kept(config, device):
    rows, width = large_shape(device)
    shapes = [(5, 3), (rows, width), (2, 3, 4, 5), (rows, width, 2, 1), (4, 6), (rows, 2 * width)]
    a, b, c, d, e, f = (p.data for p in make_params(shapes, device=device))
    last = torch.channels_last
    values = [
        a.t(),
        b.t(),
        c.to(memory_format=last),
        d.to(memory_format=last),
        e[:, ::2],
        f[:, ::2],
    ]
    params = [nn.Parameter(value) for value in values]
    strides = [p.stride() for p in params]
    gaps = [e[:, 1::2].clone(), f[:, 1::2].clone()]
    del a, b, c, d, values
    pair = Pair(config, params)
    pair.run(range(2))
    pair.step([g.contiguous() for g in make_grads(params, 2)])
    assert [p.stride() for p in params] == strides
    assert_identical([e[:, 1::2], f[:, 1::2]], gaps)


def test_expanded_and_offset_gradients_are_read_and_left_alone(device):
    shapes = [(5, 3)] * 4 + [large_shape(device)] * 2
    ours, theirs = (make_params(shapes, device=device) for _ in range(2))
    for index, (p, q) in enumerate(zip(ours, theirs, strict=True)):
        values = torch.linspace(-1, 2, p.numel() + 1).to(p)
        p.grad = values[1:].view_as(p) if index % 2 else values[:1].expand_as(p)
        q.grad = p.grad.clone()
    opt = co.AdamW(ours, compile=False)
    reference = torch.optim.AdamW(theirs)
    opt.step()
    reference.step()
    assert_matches(opt, reference)
    assert_identical([p.grad for p in ours], [q.grad for q in theirs])


def replace_data(model, opt):
    for p in model.parameters():
        p.data = p.data * 0.5


def transpose_memory(model, opt):
    for layer in (model[0], model[2]):
        layer.weight.data = layer.weight.data.t().contiguous().t()


def load_weights(model, opt):
    model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})


def replace_layer(model, opt):
    model[0] = copy.deepcopy(model[0])
    opt.param_groups[0]["params"][:2] = model[0].parameters()


def join_in_one_vector(model, opt):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())


CHANGES = {
    "replace-data": replace_data,
    "transpose-memory": transpose_memory,
    "load-weights": load_weights,
    "replace-layer": replace_layer,
    "one-vector": join_in_one_vector,
    "edit-in-place": lambda model, _: [p.data.clamp_(-0.1, 0.1) for p in model.parameters()],
    "share-memory": lambda model, _: model.share_memory(),
    "freeze": lambda model, _: model[1:3].requires_grad_(False),
    "drop-parameters": lambda _, opt: [opt.param_groups[0]["params"].pop() for _ in range(2)],
    "switch-option": lambda _, opt: opt.param_groups[0].update(maximize=True),
}


def twins(device, edit=lambda model: None):
    """Our AdamW and torch's, each with its own copy of a model."""
    for build in (lambda params: co.AdamW(params, compile=False), torch.optim.AdamW):
        model = make_model(device)
        edit(model)
        yield model, build(model.parameters())


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("at", [0, 2])
def test_changes_after_construction(device, change, at):
    (model, ours), (twin, theirs) = runs = list(twins(device))
    for net, opt in runs:
        train(net, opt, range(at))
        change(net, opt)
        train(net, opt, range(at, 4))
    assert_matches(ours, theirs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-10)


@over(TILINGS)
@pytest.mark.parametrize("at", [0, 2])
def test_state_follows_a_model_to_another_dtype_and_device(config, device, at):
    pair = Pair(config, mixed_params("cpu"))
    pair.run(range(at))
    nn.ParameterList(pair.params).to(device, torch.float32)
    pair.run(range(at, 4))
    for p in pair.params:
        assert {value.device for value in pair.ours.state[p].values()} == {p.device}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_with_tied_and_frozen_weights(device, set_to_none):
    def tie_and_freeze(model):
        model[5].weight = model[0].weight
        model[1].requires_grad_(False)

    (model, ours), (_, theirs) = runs = list(twins(device, tie_and_freeze))
    for net, opt in runs:
        for step in range(9):
            loss_of(net, step).backward()
            if step % 3 == 2:
                opt.step()
                opt.zero_grad(set_to_none)
    assert_matches(ours, theirs)
    assert model[5].weight is model[0].weight
    assert model[1].weight not in ours.state


def test_unfreezing_starts_the_count_at_one(device):
    (model, ours), (_, theirs) = runs = list(twins(device, lambda m: m[1:3].requires_grad_(False)))
    for net, opt in runs:
        train(net, opt, range(2))
        train(net.requires_grad_(), opt, [2])
    assert_matches(ours, theirs)
    assert ours.state[model[2].weight]["step"] == 1


@over(["adamw", "lars-torch-sgd"])
def test_a_step_with_no_gradient_does_nothing(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    opt.step()
    assert_identical(params, mixed_params(device))
    assert not opt.state


@over(["adamw"])
def test_shared_memory_stays_shared(config):
    params = [p.share_memory_() for p in mixed_params("cpu")]
    addresses = [p.data_ptr() for p in params]
    Pair(config, params).run(range(3))
    assert [p.data_ptr() for p in params] == addresses


@over(["adamw", "sparse-lamb"])
def test_views_of_one_storage_stay_views(config, device):
    rows, width = large_shape(device)
    (whole,) = (p.data for p in make_params([(rows + 3, width)], device=device))
    params = [nn.Parameter(part) for part in whole.split([1, rows, 2])]
    Pair(config, params).run(range(3))
    assert_identical(whole, torch.cat(params))


@pytest.mark.parametrize("large", [False, True])
def test_two_parameters_on_the_same_memory_are_refused(device, large):
    (p,) = make_params([large_shape(device) if large else (5, 3)], device=device)
    params = [p, nn.Parameter(p.data.t())]
    set_grads(params, make_grads(params, 0))
    opt = co.SGD(params, lr=0.1, compile=False)
    with refused(opt, ValueError, "overlaps"):
        opt.step()


@over(["adamw"])
def test_interleaved_views_do_not_overlap(config, device):
    (whole,) = (p.data for p in make_params([(4, 6)], device=device))
    params = [nn.Parameter(part) for part in whole.chunk(2, dim=1)]
    Pair(config, params).run(range(3))
    assert_identical(whole, torch.cat(params, dim=1))


@over(["adamw"])
def test_an_alias_made_before_or_after_the_first_step_stays_live(config, device):
    pair = Pair(config, mixed_params(device))
    early = pair.params[0].detach()
    pair.run(range(2))
    late = pair.params[2].detach()
    pair.add_group(make_params([(3,)], device=device))
    pair.run(range(2, 4))
    assert_identical([early, late], [pair.params[0].data, pair.params[2].data])


@over(["adamw", "sgdlars"])
def test_only_updated_weights_get_a_new_version(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    losses = [p.square().sum() for p in params]
    config.step(opt, params, make_grads(params, 0, missing=[2]))
    losses.pop(2).backward()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@over(["adamw", "sgdlars"])
@pytest.mark.parametrize("shape", [None, (), (1,)], ids=["float", "scalar", "vector"])
def test_lr_stays_what_the_user_made_it(config, device, shape):
    lr = 0.125 if shape is None else torch.full(shape, 0.125, device=device)
    params = make_params(device=device)
    opt = config.build(params, lr=lr)
    config.step(opt, params, make_grads(params, 0))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    (group,) = opt.param_groups
    assert type(group) is dict
    assert type(group["lr"]) is type(lr) and group["lr"] == 0.125
    assert shape is None or group["lr"] is lr


@over(["sgd"])
def test_momentum_that_starts_after_a_pause(config, device):
    pair = Pair(config, make_params(device=device))
    for step, (momentum, missing) in enumerate([(0.9, [1]), (0.0, []), (0.5, [])]):
        pair.set(momentum=momentum)
        pair.step(make_grads(pair.params, step, missing))


@over(["sgd-plain"])
def test_one_of_many_equal_tensors_is_pruned_in_place(config, device):
    runs = []
    for build in (config.build, config.build_torch):
        params = make_params([(16, 16)] * 100, device=device)
        opt = build(params)
        for p in params[20:23]:
            run_steps(config, opt, params, [1])
            p.data = p.data[:8]
        run_steps(config, opt, params, [1])
        runs.append(opt)
    assert_matches(*runs)


@over(["sgd", "adam", "adamw", "adagrad", "lamb", "overlap-sgd"])
def test_a_masked_logit_stays_masked_without_decay(config, device):
    (p,) = make_params([(4,)], device=device)
    p.data[1] = -torch.inf
    before = p.detach().clone()
    opt = config.build([p], **{"decay" if config.in_backward else "weight_decay": 0.0})
    config.step(opt, [p], [torch.ones_like(p)])
    assert p[1] == -torch.inf
    assert (p < before).sum() == 3


@over(["adamw"])
def test_one_head_steps_while_the_other_awaits_its_backward(config, device):
    heads = make_params([(3, 3)] * 2, device=device)
    opt = config.build(heads)
    for _ in range(2):
        for loss in [(head * head).sum() for head in heads]:
            opt.zero_grad()
            loss.backward()
            opt.step()
    assert [opt.state[head]["step"] for head in heads] == [2, 2]


@over(["sgd-plain"])
def test_a_schedule_may_miss_zero_by_rounding(config, device):
    params = make_params(device=device)
    opt = config.build(params)
    opt.param_groups[0]["lr"] = 0.3 - 0.1 - 0.1 - 0.1
    assert opt.param_groups[0]["lr"] < 0
    config.step(opt, params, make_grads(params, 0))
    torch.testing.assert_close(params, make_params(device=device), rtol=0, atol=1e-15)
