"""Check the CUDA kernels of every configuration against the eager path, without a GPU."""

import argparse
import math
import statistics
import sys
import time
from collections import Counter
from unittest import mock

import torch

from compiled_optim.tool.bench.shapes import SHAPE_SETS
from tests.kernels.triton_check import simulation
from tests.kernels.triton_check.cases import CASES, SHAPES, compare
from tests.kernels.triton_check.counting import BLOCK, cost, count, untouched_params

# A model of one number gives every size the value 1, which Inductor assumes that none has.
_MODELS = (SHAPES, [()], [(1, 1)])
_COUNTED = ("adamw", "adamw+clip", "lamb", "lamb+clip", "adafactor")


def check(name):
    try:
        launches = [launch for shapes in _MODELS for launch in compare(CASES[name], shapes)[2]]
    except Exception as error:
        print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
        return False
    kernels = {launch.source for launch in launches}
    print(f"ok     {name}: {len(kernels)} kernels, {len(launches)} launches", flush=True)
    return check_cost(name)


def check_cost(name):
    """Only main configurations must stay under their memory time."""
    found = cost(CASES[name])
    case = CASES[name]
    is_held = case.config.main and name == case.config.name
    fits = not found.spilled_bytes and found.resident_warps >= 16
    passed = fits and (found.issue_over_memory < 1 or not is_held)
    each = found.instructions.total() / sum(map(math.prod, BLOCK))
    print(
        f"{'ok    ' if passed else 'FAILED'} {name}: {each:.0f} instructions an element, "
        f"{found.registers} registers, {found.spilled_bytes} bytes spilled, "
        f"issue over memory time {found.issue_over_memory:.2f}",
        flush=True,
    )
    return passed


def print_counts(names):
    for model in ("resnet50", "gpt2"):
        shapes = SHAPE_SETS[model]()
        with mock.patch.multiple(torch, _fused_adamw_=_nothing, _foreach_add_=_nothing):
            fused = python_time(torch.optim.AdamW(untouched_params(shapes), fused=True))
        print(f"{model}: torch's fused AdamW takes {fused:.0f} µs of Python")
        for name in names:
            config, dtype, extras = CASES[name]
            launches = count(CASES[name], shapes)
            with simulation.stubbed():
                ours = python_time(config.build(untouched_params(shapes, dtype), True, **extras))
            parts = Counter(["Triton"] * len(launches.triton) + launches.others)
            listed = ", ".join(f"{number} {part}" for part, number in parts.items())
            print(f"  {name}: {ours:.0f} µs, {launches.total} launches ({listed})", flush=True)


def python_time(opt):
    """The median step in microseconds."""
    times = []
    for _ in range(200):
        start = time.perf_counter()
        opt.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _nothing(*arguments, **keywords):
    pass


def main():
    parser = argparse.ArgumentParser(prog="tools/check-kernels", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--count", action="store_true", help="print launches and Python time")
    parser.add_argument("--cost", action="store_true", help="only read the machine code")
    options = parser.parse_args()
    for name in options.cases:
        if name not in CASES:
            parser.error(f"there is no case {name!r}; --help lists them")
        if options.count and (CASES[name].config.in_backward or CASES[name].config.needs_loss):
            parser.error(f"{name} cannot be counted, as its step needs a loss")
    if options.count:
        print_counts(options.cases or _COUNTED)
        return 0
    check_one = check_cost if options.cost else check
    failed = [name for name in options.cases or CASES if not check_one(name)]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
