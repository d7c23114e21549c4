"""What one watched call has shown: all that a graph of it would depend on, and all that it does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from compiled_optim.graphs.operations.signature import Signature
from compiled_optim.graphs.values.inputs import Inputs
from compiled_optim.graphs.values.outcome import Outcome

from .gradient_use import GradientUse
from .guards import Guards
from .static_tensors import StaticTensors


@dataclass(eq=False)
class Observation:
    # The device for which the call was checked, and the first but the CPU that it has used.
    device: torch.device
    accelerator: torch.device | None

    # What a later call must have in common with this one. `settings` are torch's global ones.
    inputs: Inputs
    guards: Guards
    settings: Any
    static_tensors: StaticTensors
    gradients: GradientUse

    # What the call does.
    signature: Signature
    outcome: Outcome
    # The indices of the inputs that it changes in place.
    changed_inputs: list[int]
    # How often it steps each optimizer of this package.
    steps: dict[Optimizer, int]
    generators: list[torch.Generator]
    modules: list[nn.Module]
    has_compiled_code: bool

    # What it does that no graph can hold. These are errors.
    obstacles: list[str]
    # Why no replay could have the effects of this call. It then runs without a graph.
    fallback_reasons: list[str]
    # Whether all that it changes is known, so that such a call could be taken back.
    can_be_undone: bool
    # Whether its inputs were laid out as a graph's copies of them are.
    had_copies: bool

    def correct_device(self) -> bool:
        """Go by the device that the call has really used. Return whether that is another one."""
        used = self.accelerator or torch.device("cpu")
        if used == self.device:
            return False
        self.device = used
        self.obstacles = []  # they were found for the wrong device
        return True
