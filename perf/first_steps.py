"""A script that prints the seconds that construction and three steps take in its new process.

It also runs against an older commit's package, so it uses nothing from perf/, and only what
`compiled_optim.tool.bench` had then.
"""

import json
import sys

import torch

from compiled_optim.tool.bench.rules import RULES
from compiled_optim.tool.bench.shapes import Workload, specs_from_shapes
from compiled_optim.tool.bench.timing import Contender, stepping, time_once


def first_steps(rule: str, shapes: list[list[int]], device: str, keywords: dict) -> float:
    workload = Workload(specs_from_shapes(shapes), torch.device(device))
    params, steps = workload.parameters(), []
    # Constructing any torch optimizer imports Dynamo, which is not ours to save.
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    construction = Contender(lambda: steps.append(RULES[rule].step(params, **keywords)))
    step = stepping(lambda: steps[0](), params, workload)
    return sum(time_once(part, workload.device) for part in (construction, step, step, step))


if __name__ == "__main__":
    print(first_steps(*json.loads(sys.argv[1])))
