"""A model and tensors to spread over the ranks, and ways to look at them whole."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from compiled_optim.devices import KINDS
from tests.distributed.ranks import WORLD
from tests.support import LR_FACTORS, assert_near, params_of, scale_lr
from tests.table import over


def each(configs, exhaustive=()):
    """Like `table.over`, but all cases stay in the worker that has started the ranks."""
    return over(configs, exhaustive, grouped=False)


@cache
def mesh(*shape):
    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def make_model(dtype=torch.float64, wide=False):
    """Some of its shards are uneven, and some are empty. If `wide`, some tensors are large."""
    width = KINDS["cpu"].large // 4 + 3 if wide else 7
    torch.manual_seed(0)
    layers = [nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3), nn.Tanh(), nn.Linear(3, 1)]
    return nn.Sequential(*layers).to(dtype)


def shard_model(model, mesh_shape=(WORLD,)):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh(*mesh_shape))
    return model


def loss_on(model, step, split):
    """The loss of a step's batch: with `split`, of this rank's share of it."""
    data = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
    if split:
        data = data.chunk(WORLD)[dist.get_rank()]
    data = data.to(next(model.parameters()).dtype)
    return (model(data[:, :4]) - data[:, 4:]).square().mean()


def train(config, model, opt, steps, split=False, set_to_none=True):
    for step in steps:
        scale_lr(opt, LR_FACTORS[step % len(LR_FACTORS)])
        for param in model.parameters():
            if param.grad is not None:
                param.grad = None if set_to_none else param.grad.zero_()
        loss = loss_on(model, step, split)
        loss.backward()
        if config.needs_loss:
            opt.step(loss=mean_over_ranks(loss) if split else loss.detach())
        else:
            opt.step()


def mean_over_ranks(value):
    value = value.detach() / WORLD
    dist.all_reduce(value)
    return value


def spread(tensor, like):
    """A whole tensor, which every rank has, laid out as `like` is."""
    if tensor is None or not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def whole(value):
    """A number, a tensor or a DTensor as an ordinary tensor of its own."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64)
    value = value.detach()
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.clone()


def gather(opt):
    """`support.snapshot`, with the shards put together."""
    gathered = []
    for p in params_of(opt):
        entry = {"weight": p, **opt.state.get(p, {})}
        # Each tensor takes a collective, so all ranks must go in one order.
        gathered.append({key: whole(entry[key]) for key in sorted(entry) if entry[key] is not None})
    return gathered


def assert_all_near(actual, expected, tolerance):
    """A gathered snapshot agrees with every entry of another."""
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for key, value in theirs.items():
            assert_near(ours[key], value, tolerance, f"{key} of parameter {index}")


WRAPPERS = {"FSDP": shard_model, "DDP": DistributedDataParallel, None: lambda model: model}


def flatten(model, **options):
    """Wrap the model in FSDP1, with its middle layer as a unit of its own."""
    options = dict(device_id=torch.device("cpu"), use_orig_params=True) | options
    model[2] = FullyShardedDataParallel(model[2], **options)
    return FullyShardedDataParallel(model, **options)
