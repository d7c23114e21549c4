"""What a CUDA graph does, on any device: record a step's ATen calls, then repeat only those."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import LOSSES, LR_FACTORS, linear_loss, make_grads, scale_lr


class HostRead(AssertionError):
    pass


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__name__ == "DTensor" for cls in types):
            return NotImplemented  # it comes back as calls on the local parts
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in func.tags:
            raise HostRead(f"{func} reads a value on the host")
        # Indexing has a data-dependent shape only with a mask.
        by_position = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        if torch.Tag.dynamic_output_shape in func.tags and not by_position:
            raise HostRead(f"{func} has a data-dependent shape")
        result = func(*args, **kwargs)
        if func.namespace in ("aten", "c10d"):
            self.calls.append((func, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        """Return what stands for each of the recorded tensors this time, by id."""
        fresh = {}
        for func, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs)
            )
            again = func(*args, **kwargs)
            if func.namespace == "c10d":
                torch.distributed.Work.unbox(tree_leaves(again)[-1]).wait()
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(again), strict=True))
        return fresh


@contextlib.contextmanager
def no_host_sync(device):
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class StaticRun:
    """An optimizer whose gradients and loss stay at fixed addresses, under a changing schedule."""

    def __init__(self, config, opt, params, missing=()):
        self.config, self.opt, self.params, self.missing = config, opt, params, missing
        self.grads = make_grads(params, 0, missing)
        self.loss = torch.zeros((), device=params[0].device)
        if not config.in_backward:
            for p, grad in zip(params, self.grads, strict=True):
                p.grad = grad

    def feed(self, number):
        for static, new in zip(self.grads, make_grads(self.params, number), strict=True):
            if static is not None:
                static.copy_(new)
        self.loss.fill_(LOSSES[number % len(LOSSES)])

    def schedule(self, number):
        """Change every kind of number that a scheduler or a user might."""
        if not isinstance(self.opt.param_groups[0]["lr"], torch.Tensor):
            scale_lr(self.opt, LR_FACTORS[number % len(LR_FACTORS)])
        for group in self.opt.param_groups:
            if "betas" in group:
                group["betas"] = (0.9 - 0.03 * number, 0.99 - 0.01 * number, *group["betas"][2:])
            for name in ("momentum", "weight_decay", "decay", "eps"):
                # Adafactor's eps is a pair, and that of Muon's iteration counts as a flag.
                is_flag = name == "eps" and "ns_steps" in group and group.get("use_muon", True)
                if group.get(name) and not (is_flag or isinstance(group[name], tuple)):
                    group[name] *= 0.9

    def step(self):
        if self.config.in_backward:
            self.opt.step(linear_loss(self.params, self.grads))
        else:
            self.opt.step(**({"loss": self.loss} if self.config.needs_loss else {}))

    def ordinary(self, numbers):
        for number in numbers:
            self.feed(number)
            self.schedule(number)
            self.step()
