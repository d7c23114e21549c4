"""Allocators, settings and sizes that only a GPU has."""

import pytest
import torch

import compiled_optim as co
from tests.gpu.common import assert_script_passes
from tests.graphs.replay import no_host_sync

pytestmark = [pytest.mark.cuda, pytest.mark.every_cuda_case]


def ones(count, gradient=1.0, dtype=torch.float32):
    param = torch.ones(count, device="cuda", dtype=dtype, requires_grad=True)
    param.grad = torch.full_like(param, gradient)
    return param


def test_kernels_are_built_while_new_tensors_default_to_cuda(tmp_path):
    assert_script_passes(
        """
        import torch, compiled_optim as co
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        weight = torch.ones(1024, requires_grad=True)
        weight.sum().backward()
        co.SGD([weight], lr=0.25, compile=True).step()
        assert (weight == 0.75).all()
        """,
        COMPILED_OPTIM_CACHE_DIR=str(tmp_path / "store"),
    )


@pytest.mark.parametrize("allocator", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_another_allocator_takes_record_stream_and_graphs(allocator):
    assert_script_passes(
        """
        import torch, compiled_optim as co
        from tests.gpu import common

        for compile in (False, True):
            model = common.mlp().cuda()
            model(torch.ones(64, device="cuda")).sum().backward()
            co.SGD(model.parameters(), lr=0.1, compile=compile).step()
            for param in model.parameters():
                param.data.record_stream(torch.cuda.Stream())

        def route(*parts):
            update = common.by_graphed(*parts)
            return lambda x: (update(x), torch.cuda.empty_cache())[0]

        batches = [*torch.randn(3, 32, 64, device="cuda")]
        model = common.mlp().cuda()
        common.assert_trains_as_torch(route, model, common.regression_loss, batches, 1e-3)
        """,
        PYTORCH_CUDA_ALLOC_CONF=allocator,
    )


def test_a_converted_fused_optimizer_still_spares_the_scaler_its_wait():
    param = ones(1024)
    scaler = torch.amp.GradScaler()
    optimizer = co.convert(torch.optim.AdamW([param], fused=True), compile=False)
    for device in ("cpu", "cpu", "cuda"):  # only the last step is held to it
        optimizer.zero_grad()
        scaler.scale(param.sum()).backward()
        with no_host_sync(torch.device(device)):
            scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[param]["step"] == 3


def test_a_denormal_second_moment_is_not_flushed_to_zero():
    ours, theirs = ones(1024, 1e-18), ones(1024, 1e-18)
    co.Adam([ours], lr=0.5, eps=1e-30, compile=True).step()
    torch.optim.Adam([theirs], lr=0.5, eps=1e-30).step()
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=0)


def test_torchs_profiler_shows_the_step_and_its_kernels():
    optimizer = co.AdamW([ones(2**20)], compile=True)
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
        torch.ones(8, device="cuda").cpu()
    if all(event.device_type != torch.autograd.DeviceType.CUDA for event in profile.events()):
        pytest.skip("this machine's profiler sees no kernels")
    names = " ".join(event.name for event in profile.events())
    assert "Optimizer.step#AdamW" in names and "triton_" in names


def test_a_tensor_may_have_more_elements_than_32_bits_count():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free device memory")
    param = ones(2**31 + 1029, dtype=torch.bfloat16)
    co.SGD([param], lr=0.5, compile=True).step()
    assert param.min() == param.max() == 0.5
