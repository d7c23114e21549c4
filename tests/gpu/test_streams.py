"""Steps on other streams than the default. A stream is held back, so that a race is always lost."""

import gc

import pytest
import torch

import compiled_optim as co
from tests.support import both_modes, make_grads, make_params, set_grads

pytestmark = [pytest.mark.cuda, pytest.mark.every_cuda_case]
SHAPES = [(256, 256)] * 8
CYCLES = 10**9  # about half a second


def with_gradients():
    params = make_params(SHAPES, torch.float32, "cuda")
    set_grads(params, make_grads(params, 0))
    return params


def overwrite_free_memory():
    """What the default stream's next allocations would do to a block that is freed too early."""
    return [torch.full((rows, 256), 777.0, device="cuda") for rows in [256] * 64 + [2048] * 32]


@pytest.mark.parametrize(
    "options", [{"compile": True}, {"compile": True, "flatten": True}, {"compile": False}], ids=str
)
def test_a_first_step_on_a_side_stream_keeps_the_weights(options):
    side = torch.cuda.Stream()
    # The first round loads the kernels and fills the allocator, which both wait for the device.
    for delay in (0, CYCLES):
        params = with_gradients()
        expected = [(p.detach() - 0.1 * p.grad).cpu() for p in params]
        optimizer = co.SGD(params, lr=0.1, **options)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            optimizer.step()
        was_behind = not side.query()
        overwrite_free_memory()
        torch.cuda.synchronize()
        torch.testing.assert_close([p.detach().cpu() for p in params], expected)
    if not was_behind:
        pytest.skip("the step waited for its stream, so there was no race")


@both_modes
def test_record_stream_protects_a_weight_that_is_being_offloaded(compile):
    side = torch.cuda.Stream()
    params = with_gradients()
    optimizer = co.SGD(params, lr=0.1, compile=compile)
    optimizer.step()
    expected = [p.detach().cpu() for p in params]
    copies = [torch.empty(p.shape, pin_memory=True) for p in params]
    overwrite_free_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * CYCLES)
        for param, copy in zip(params, copies, strict=True):
            copy.copy_(param.data, non_blocking=True)
            param.data.record_stream(side)
            param.grad = None
            param.data = copy
    optimizer.release_buffers()
    gc.collect()
    overwrite_free_memory()
    torch.cuda.synchronize()
    torch.testing.assert_close(copies, expected)


@both_modes
def test_record_stream_protects_state_that_is_being_offloaded(compile):
    side = torch.cuda.Stream()
    params = with_gradients()
    optimizer = co.AdamW(params, compile=compile)
    optimizer.step()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    expected = [tensor.cpu() for tensor in state]
    copies = [torch.empty_like(tensor, pin_memory=True) for tensor in expected]
    overwrite_free_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * CYCLES)
        for copy in copies:
            copy.copy_(state[0], non_blocking=True)
            state.pop(0).record_stream(side)
    optimizer.state.clear()
    optimizer.release_buffers()
    gc.collect()
    overwrite_free_memory()
    torch.cuda.current_stream().synchronize()  # it gets there before the side stream
    torch.cuda.synchronize()
    torch.testing.assert_close(copies, expected)


def test_steps_that_are_queued_use_their_own_lr_and_gradients():
    """They are more than one block of pinned memory holds."""
    weight = torch.zeros(4, device="cuda", requires_grad=True)
    optimizer = co.SGD([weight], lr=1.0, compile=True)
    steps = range(1, 300)
    grads = torch.tensor([[-1.0] * 4, [-2.0] * 4, [-4.0] * 4], device="cuda")
    optimizer.prepare()
    torch.cuda._sleep(CYCLES)
    for step in steps:
        weight.grad = grads[step % 3]
        optimizer.param_groups[0]["lr"] = step / 512
        optimizer.step()
    assert weight.tolist() == [sum(step / 512 * 2 ** (step % 3) for step in steps)] * 4


@both_modes
def test_a_step_in_backward_over_two_streams_uses_its_own_lr(compile):
    late, early = (torch.zeros(1024, 1024, device="cuda", requires_grad=True) for _ in range(2))
    optimizer = co.SGD([late, early], lr=1.0, compile=compile)
    co.step_in_backward(optimizer)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    one = torch.ones((), device="cuda")
    for lr, delay in [(1.0, 0), (2.0, 0), (4.0, 0), (0.25, CYCLES)]:
        optimizer.param_groups[0]["lr"] = lr
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            first = early.sum()
        # Backward starts with what came last, so the hook that sends lr is on the slow stream.
        with torch.cuda.stream(streams[1]):
            held_back = late * 1
            held_back.register_hook(lambda _, delay=delay: torch.cuda._sleep(delay))
            second = held_back.sum()
        torch.cuda.synchronize()
        torch.autograd.backward([first, second], [one, one])
    torch.cuda.synchronize()
    assert (late == -7.25).all() and (early == -7.25).all()


def test_a_replay_follows_the_current_stream():
    side = torch.cuda.Stream()
    total = torch.zeros((), device="cuda")
    add = co.graphed(lambda x: total.add_(x) * 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for number in range(1, 7):
            torch.cuda._sleep(CYCLES // 20)
            result = add(torch.full((), number, dtype=torch.float32, device="cuda"))
        assert result.item() == 21
