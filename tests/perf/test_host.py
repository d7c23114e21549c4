"""The suite of the host's time measures the steps that it says."""

from itertools import pairwise

import torch

from compiled_optim.tool.bench.timing import time_once
from perf.case import Case
from perf.suites import host


def test_every_step_has_a_new_lr_and_new_gradient_addresses():
    case, seen = Case("AdamW", host.SIX_TENSORS), []

    def note(optimizer, *_):
        (group,) = optimizer.param_groups
        seen.append([group["lr"], *(param.grad.data_ptr() for param in group["params"])])

    def factory(params):
        optimizer = torch.optim.AdamW(params)
        optimizer.register_step_pre_hook(note)
        return optimizer

    contender = host.scheduled(case, factory)
    for _ in range(4):
        time_once(contender, case.device)
    assert [len(step) for step in seen] == [7] * 4
    for before, after in pairwise(seen):
        assert all(old != new for old, new in zip(before, after, strict=True))
