"""Gives a saved weight's extra bits the form that the loading optimizer keeps, or drops them."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.precision import CORRECTION, MASTER, corrected, with_correction
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import StateSpec
from compiled_optim.engine.storage.coded import parts_of
from compiled_optim.engine.storage.sharding import distribute_like, local_part

KEYS = {"master": MASTER, "master24": CORRECTION}
SPECS = {
    MASTER: StateSpec("element", "element", torch.float32),
    CORRECTION: StateSpec("element", "element", torch.int8),
}


def convert(
    entry: dict[str, Any], key: str, saved: Tensor, program: Program, param: Tensor
) -> None:
    """Put `saved`, which stood under the other `key`, into the entry as the program keeps it."""
    wanted = CORRECTION if key == MASTER else MASTER
    if wanted not in program.states:
        return
    weight, source = private.local_shard(param).detach(), local_part(saved, param).detach()
    result = torch.empty_like(weight, dtype=SPECS[wanted].dtype)
    for part in parts_of(weight):
        values = source[part].to(weight.device)
        if wanted == MASTER:
            result[part] = corrected(weight[part].float(), values, weight.dtype)
        else:
            # The model may not have been loaded yet. Its weight is the master's nearest.
            rounded, correction = with_correction(values, weight.dtype, 0.5)
            result[part] = correction.where(rounded == values.to(weight.dtype), 127)
    entry[wanted] = distribute_like(result, param, param.shape)
