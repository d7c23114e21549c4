"""FSDP2 with CPU offload, where the shards are not on the mesh's kind of device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from tests.distributed.common import assert_all_near, each, make_model
from tests.distributed.ranks import ON_RANKS
from tests.support import params_of

pytestmark = ON_RANKS


def local_snapshot(opt):
    entries = [{"weight": p, **opt.state[p]} for p in params_of(opt)]
    return [{k: getattr(v, "_local_tensor", v).detach() for k, v in e.items()} for e in entries]


def step_on_a_mesh_of_another_device(config):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    p = nn.Parameter(distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)]))
    p.grad = torch.ones_like(p)
    opt = config.build([p])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(mesh), "device_type", "meta")
        opt.step()
        opt.step()
    return local_snapshot(opt)[0]["exp_avg"]


@each(["adamw"])
def test_state_stays_beside_its_shard(ranks, config):
    for moment in ranks.run(step_on_a_mesh_of_another_device, config):
        torch.testing.assert_close(moment, torch.full((2, 3), 1 - 0.9**2))


def saved_after_replacing_shards(config):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    p = nn.Parameter(distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)]))
    p.grad, opt = torch.ones_like(p), config.build([p])
    for _ in range(3):
        opt.step()
        moment = opt.state[p]["exp_avg"]
        moment._local_tensor = moment._local_tensor.clone()  # to the host and back
    return opt.state_dict()["state"][0]["exp_avg"].full_tensor()


@each(["adamw"])
def test_steps_follow_a_shard_that_an_offloader_has_replaced(ranks, config):
    for moment in ranks.run(saved_after_replacing_shards, config):
        torch.testing.assert_close(moment, torch.full((4, 3), 1 - 0.9**3))


@pytest.fixture
def one_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.parametrize("policy", [OffloadPolicy, CPUOffloadPolicy])
@each(["adamw"])
def test_fsdp_on_a_gpu_matches_torch(config, one_gpu, policy):
    results = []
    for build in (config.build, config.build_torch):
        model = fully_shard(make_model(), mesh=one_gpu, offload_policy=policy())
        opt = build(list(model.parameters()))
        for _ in range(3):
            opt.zero_grad()
            model(torch.ones(2, 4, dtype=torch.float64, device="cuda")).sum().backward()
            opt.step()
        results.append(local_snapshot(opt))
    assert_all_near(*results, 1e-10)
