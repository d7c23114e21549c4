"""Times how long one of our optimizers takes to start, here and in a process of its own."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from compiled_optim.backends.store import Store, location, unpack
from compiled_optim.bench.timing import synchronize, time_once
from compiled_optim.optimizers import RuleOptimizer
from compiled_optim.profiler.scratch import Blueprint, Scratch

# The clock starts after what any of torch's optimizers imports, since the script pays that now.
_CHILD = f"""
import sys, time, torch
torch.set_num_threads(int(sys.argv[2]))
torch.optim.SGD([torch.zeros(1)]).step()
began = time.perf_counter()
from {__name__} import _start_from_file
print(time.perf_counter() - began + _start_from_file(sys.argv[1]))
"""


def start(scratch: Scratch) -> tuple[RuleOptimizer, float, bool]:
    """Ours, the seconds from its constructor to its first step's end, and if it built kernels."""
    params, stored = scratch.workload.parameters(), _stored()
    synchronize(scratch.device)
    began = time.perf_counter()
    optimizer = scratch.blueprint.ours(params)
    optimizer.prepare()  # a build in the background counts too
    synchronize(scratch.device)
    seconds = time.perf_counter() - began + time_once(scratch.contender(optimizer), scratch.device)
    return optimizer, seconds, type(optimizer).__name__ in map(_label, _stored() - stored)


def seconds_in_a_new_process(blueprint: Blueprint) -> float | None:
    """What every later run pays. Here, the script and earlier optimizers have paid a part."""
    torch.cuda.empty_cache()
    # The working folder may have changed since this package was found in it.
    folders = [os.path.abspath(f) for f in [*sys.path, str(Path(__file__).parents[2])]]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "blueprint")
        try:
            file.write_bytes(pickle.dumps(blueprint.with_known_options()))
            child = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD, file, str(torch.get_num_threads())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
            )
        except (AttributeError, OSError, pickle.PicklingError, subprocess.CalledProcessError):
            return None
    return float(child.stdout.split()[-1])


def _start_from_file(name: str) -> float:
    return start(Scratch(pickle.loads(Path(name).read_bytes())))[1]


def _stored() -> set[Path]:
    # Opening the store would create its folder, which an eager run has no use for.
    with contextlib.suppress(OSError):
        return set(Store(location()).files())
    return set()


def _label(file: Path) -> str | None:
    """The optimizer that an entry was built for."""
    with contextlib.suppress(Exception):
        return str(unpack(file).meta["label"])
    return None
