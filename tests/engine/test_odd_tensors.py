"""Tensors whose memory is not simply their values."""

import random

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import compiled_optim as co
from tests.engine.models import refused
from tests.support import (
    assert_identical,
    assert_matches,
    assert_ran_compiled,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)

pytestmark = [pytest.mark.xdist_group("Adam"), pytest.mark.usefixtures("large_from_1024")]
SHAPES = [(4, 4), (3, 5), (7,), (), (0, 3), (40, 33)]
has_grad_dtype = pytest.mark.skipif(
    not hasattr(torch.Tensor, "grad_dtype"), reason="torch has no grad_dtype"
)


class Tagged(torch.Tensor):
    pass


def made_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


# Each gives a new tensor with the same values.
WRITABLE = {
    "plain": torch.clone,
    "transposed": lambda x: x.t().contiguous().t().detach().clone(),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
    "negated": lambda x: torch._neg_view(-x),
    "conjugated": lambda x: x.conj().resolve_conj().clone().conj(),
    "shared": lambda x: x.clone().share_memory_(),
    "numpy": lambda x: torch.from_numpy(x.numpy().copy()),
    "subclass": lambda x: x.clone().as_subclass(Tagged),
}
# These may have other values.
READABLE = WRITABLE | {
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "expanded": lambda x: x.sum().expand(x.shape),
    "inference": made_in_inference_mode,
    "requires-grad": lambda x: x.clone().requires_grad_() * 1,
    "missing": lambda x: None,
}


def plain_copy(x):
    return x if x is None else torch.empty(x.shape, dtype=x.dtype).copy_(x.detach())


@pytest.mark.filterwarnings("ignore:.*no longer in shared memory")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_gives_torchs_result_on_plain_copies(seed, dtype, tracked):
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)

    def draw(kinds, shape, odd_share):
        kind = chance.choice(list(kinds)) if chance.random() < odd_share else "plain"
        return kinds[kind](torch.randn(shape, dtype=dtype, generator=generator))

    # With few odd tensors, the tracker meets them alone.
    share = (0.1, 0.6)[seed % 2]
    params = [draw(WRITABLE, shape, share).requires_grad_() for shape in SHAPES]
    copies = [plain_copy(p).requires_grad_() for p in params]
    ours = co.AdamW(params, lr=0.1, compile=tracked)
    theirs = torch.optim.AdamW(copies, lr=0.1)
    for _ in range(8):
        p, q = chance.choice([*zip(params, copies, strict=True)])
        odd = WRITABLE[chance.choice(list(WRITABLE))]
        if (edit := chance.random()) < 0.2:
            p.data = odd(plain_copy(p))
        elif edit < 0.4 and ours.state[p]:
            ours.state[p]["exp_avg"] = odd(plain_copy(ours.state[p]["exp_avg"]))
        for p, q in zip(params, copies, strict=True):
            p.grad = draw(READABLE, p.shape, share)
            q.grad = plain_copy(p.grad)
        ours.step()
        theirs.step()
        for p, q in zip(params, copies, strict=True):
            torch.testing.assert_close(plain_copy(p), q.detach())
            torch.testing.assert_close(plain_copy(p.grad), q.grad, rtol=0, atol=0)
    if tracked:
        assert_ran_compiled(ours)


def started(compile, build=co.AdamW):
    params = make_params(SHAPES, torch.float32)
    opt = build(params, lr=0.1, **({"compile": compile} if build is co.AdamW else {}))
    set_grads(params, make_grads(params, 0))
    opt.step()
    opt.step()
    return opt, params


def test_state_that_gets_a_neg_bit_where_it_lies(tracked):
    runs = [started(tracked), started(None, torch.optim.AdamW)]
    for (opt, params), negated in zip(runs, (torch._neg_view, torch.neg), strict=True):
        moment = opt.state[params[0]]["exp_avg"]
        moment.data = negated(moment.data)
        opt.step()
    assert_matches(runs[0][0], runs[1][0])


def test_inference_tensors_train_in_inference_mode(tracked):
    with torch.inference_mode():
        runs = [started(tracked)[0], started(None, torch.optim.AdamW)[0]]
        for opt in runs:
            assert opt.param_groups[0]["params"][0].is_inference()
            opt.load_state_dict(opt.state_dict())
            opt.step()
        assert_matches(*runs)


UNWRITABLE = {
    "inference mode": made_in_inference_mode,
    "expanded": lambda x: x[:1].expand(x.shape),
    "TwoTensor": lambda x: TwoTensor(x, x.clone()),
}


@pytest.mark.parametrize("cause", UNWRITABLE)
def test_a_weight_that_cannot_be_written_is_refused_before_any_other_is(cause, tracked):
    first = torch.ones(3)
    odd = UNWRITABLE[cause](torch.ones(3, 2))
    first.grad, odd.grad = torch.ones(3), torch.ones(3, 2)
    opt = co.AdamW([first, odd], compile=tracked)
    with pytest.raises((RuntimeError, TypeError), match=f"parameter 1 of group 0 .*{cause}"):
        opt.step()
    assert first.tolist() == [1] * 3 and not any(entry["step"] for entry in opt.state.values())


def test_state_whose_memory_has_been_freed_is_refused(tracked):
    opt, params = started(tracked)
    opt.state[params[0]]["exp_avg"] = torch.ones(4, 4)
    opt.state[params[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter 0 .* freed"):
        opt.step()


@pytest.mark.parametrize("call", ["step", "prepare", "sync_hyperparameters", "load_state_dict"])
def test_real_tensors_under_a_fake_mode_are_left_alone(call, tracked):
    (opt, _), (undisturbed, _) = started(tracked), started(tracked)
    arguments = [opt.state_dict()] * (call == "load_state_dict")
    for each in (opt, undisturbed):
        each.param_groups[0]["lr"] = 0.5
    with refused(opt, RuntimeError, "FakeTensorMode"), FakeTensorMode(allow_non_fake_inputs=True):
        getattr(opt, call)(*arguments)
    opt.step()
    undisturbed.step()
    assert_identical(snapshot(opt), snapshot(undisturbed))


def test_a_step_is_not_left_out_of_a_trace_in_silence(tracked):
    opt, _ = started(tracked)
    with refused(opt, RuntimeError, "Proxy"):
        make_fx(lambda: opt.step())()


def test_fake_tensors_are_refused_inside_their_mode_and_outside(tracked):
    with FakeTensorMode():
        fake = nn.Parameter(torch.ones(4, 4))
        fake.grad = torch.ones(4, 4)
        opt = co.AdamW([fake], compile=tracked)
        with pytest.raises(RuntimeError, match="FakeTensorMode"):
            opt.step()
    with pytest.raises(TypeError, match="parameter 0 of group 0 is a FakeTensor"):
        opt.step()
    opt, params = started(tracked)
    params[0].grad = fake.grad
    with refused(opt, RuntimeError, "parameter 0 of group 0 .* fake"):
        opt.step()


@has_grad_dtype
@pytest.mark.parametrize("when", ["at-once", "after-a-narrow-one", "in-backward"])
@pytest.mark.parametrize("declared", [None, torch.float32])
def test_a_wide_gradient_is_not_narrowed(when, declared):
    p = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    opt = co.SGD([p], lr=1.0, precision="master", compile=False)
    if when == "after-a-narrow-one":
        p.grad = torch.zeros_like(p)
        opt.step()
    p.grad = None
    p.grad_dtype = declared
    wide = torch.full((4,), 1 + 2**-12)
    if when == "in-backward":
        co.step_in_backward(opt)
        p.backward(wide)
    else:
        p.grad = wide
        opt.step()
    assert_identical(opt.state[p]["master_weight"], -wide)
