"""Lets the independent launches of a captured step overlap."""

import functools
from collections.abc import Callable, Sequence

import torch

from . import memory

_BRANCHES = 4


@functools.cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_BRANCHES)]


def run_independent(device: torch.device, jobs: Sequence[Callable[[], None]]) -> None:
    """Run jobs that share no output. In a CUDA graph they become parallel branches.

    One after another, each kernel would leave the GPU partly idle as it starts and ends. Outside
    a graph the host is the limit, and switching streams would only add to its work.
    """
    if len(jobs) < 2 or not memory.is_capturing(device):
        for job in jobs:
            job()
        return
    main, sides = torch.cuda.current_stream(device), _side_streams(device)[: len(jobs)]
    for side in sides:
        side.wait_stream(main)
    for branch, side in enumerate(sides):
        with torch.cuda.stream(side):
            for job in jobs[branch :: len(sides)]:
                job()
    for side in sides:
        main.wait_stream(side)
