"""Gives saved state the form that `FullyShardedDataParallel` (FSDP1) can gather.

It wants one dtype, and the parameter's shape, for every tensor of every rank. A load narrows them
again, and gets the very values back.
"""

from typing import Any

import torch

from compiled_optim._torch import fsdp
from compiled_optim.compiler.precision import compute_dtype
from compiled_optim.engine.arrangement import program_for
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.coded import conform


def widen(engine: Engine, inputs: StepInputs, saved: dict[str, Any]) -> None:
    """Replace the entries of flattened parameters in the state dict `saved`."""
    if not (fsdp.may_be_in_use() and any(map(_mixes_dtypes, inputs.groups))):
        return
    for group, listed in zip(inputs.groups, saved["param_groups"], strict=True):
        wide = {**group, "state_bits": 32}
        for param, number in zip(group["params"], listed["params"], strict=True):
            if fsdp.is_flattened(param) and (entry := dict(saved["state"].get(number, {}))):
                program = program_for(engine.algorithm, inputs, wide, param, nonzero=True)
                conform(entry, program, param)
                for key, spec in program.states.items():
                    if spec.per == "element" and key in entry:
                        entry[key] = entry[key].to(compute_dtype(param.dtype))
                saved["state"][number] = entry


def _mixes_dtypes(group: Group) -> bool:
    """Not by the pieces' own state, since all ranks must agree."""
    keywords = (group.get(key) for key in ("state_bits", "precision", "ema_decay"))
    is_fp16 = any(param.dtype == torch.float16 for param in group["params"])
    return is_fp16 or any(value is not None for value in keywords)
