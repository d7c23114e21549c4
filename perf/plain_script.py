"""A user's script, which knows nothing of compiled_optim.

It prints the seconds that passed outside torch's own imports: from `sys.argv[1]`, the time at which
its process was started, to its first line, and from building AdamW to the end of three steps.
"""

import json
import sys
import time


def main(started: float, shapes: list[list[int]], device: str) -> float:
    launch = time.time() - started
    import torch

    params = [torch.nn.Parameter(torch.ones(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    torch.optim.Optimizer([torch.zeros(1)], {})  # imports Dynamo, and is not switched
    began = time.perf_counter()
    optimizer = torch.optim.AdamW(params)
    for _ in range(3):
        optimizer.step()
    params[-1].sum().item()
    return launch + time.perf_counter() - began


if __name__ == "__main__":
    print(main(float(sys.argv[1]), *json.loads(sys.argv[2])))
