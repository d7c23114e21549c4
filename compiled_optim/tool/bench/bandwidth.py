"""The memory bandwidth of a device, from contenders that run in the same rounds as the steps."""

from collections.abc import Mapping

import torch

from .timing import Contender, Timing

# The size of each of the two buffers, which is far more than the caches hold.
PROBE_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}


class Bandwidth:
    def __init__(self, device: torch.device) -> None:
        self.buffer_bytes = PROBE_BYTES[device.type]
        source = torch.ones(self.buffer_bytes // 4, device=device)
        target = torch.ones_like(source)
        on_cuda = device.type == "cuda"
        self.contenders = {"copy": Contender(lambda: target.copy_(source), device_time=on_cuda)}
        if not on_cuda:
            # A CPU reads a cache line before it overwrites it, so a copy moves half as much again
            # as it is credited with. An update in place, like a step, has no such hidden read.
            self.contenders["negate in place"] = Contender(source.neg_)
            self.contenders["add in place"] = Contender(lambda: target.add_(source))

    def bytes_per_second(self, timings: Mapping[str, Timing]) -> float:
        """Bytes read plus bytes written, by the probe that did best."""
        transfers = {"copy": 2, "negate in place": 2, "add in place": 3}
        return max(
            transfers[name] * self.buffer_bytes / timings[name].median for name in self.contenders
        )
