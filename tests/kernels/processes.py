"""Runs scripts in new processes, each with a store of the test's choice."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

PRELUDE = """
import os, sys, time, warnings
import torch
import compiled_optim as co
from compiled_optim.kernels import loader
from compiled_optim.kernels.build_queue import build_queue
from compiled_optim.engine import native
from tests.support import assert_ran_compiled

def make(**options):
    p = torch.nn.Parameter(torch.zeros(1024))
    p.grad = torch.ones(1024)
    return p, co.SGD([p], lr=1.0, **options)

def check(p, opt, steps=1):
    assert_ran_compiled(opt)
    assert (p == -steps).all(), p
"""


def environment(store, **variables):
    ours = {"COMPILED_OPTIM_CACHE_DIR": store, "COMPILED_OPTIM_COMPILE": "", "PYTHONPATH": ROOT}
    return os.environ | {name: str(value) for name, value in (ours | variables).items()}


def python(*arguments, store, input=None, **variables):
    """Run Python with these environment variables, and fail if it does."""
    command = [sys.executable, *map(str, arguments)]
    env = environment(store, **variables)
    result = subprocess.run(
        command, env=env, input=input, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result


def run(script, store, **variables):
    """Run a script that may use the names of `PRELUDE`."""
    return python("-c", PRELUDE + script, store=store, **variables)
