"""Single numbers that kernels leave on the device for the optimizer, such as a gradient's norm.

No group lists them. The next step's kernels can read them, so they may also be counts.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from compiled_optim.compiler.operands import Role
from compiled_optim.devices import kind_of, widest_dtype

from .cohort import Cohort


class StepOutputs:
    """These outlive plans."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.by_name: Mapping[str, Tensor] = self._tensors

    def set(self, name: str, value: float) -> None:
        """Keep this output from now on, whether or not a kernel has written it yet."""
        self._get_or_add(name).fill_(value)

    def move_into(self, cohorts: Sequence[Cohort]) -> list[Cohort]:
        """Go on in a new plan's memory. Return the cohorts that must run in every step for that."""
        if not cohorts:
            return []
        cells: dict[str, Tensor] = {}
        writers = []
        for cohort in cohorts:
            for ref in cohort.program.refs(Role.NEXT_INPUT):
                if ref.name not in cohort.program.numbers and ref.name not in cells:
                    cells[ref.name] = cohort.vectors[ref][0]
                    writers.append(cohort)

        device = cohorts[0].device
        for name in {*self._tensors, *cells}:
            old = self._get_or_add(name)
            is_upload = old.is_cpu and kind_of(device).pins_memory
            new = old.to(widest_dtype(device)).to(device, non_blocking=is_upload)
            self._tensors[name] = cells[name].copy_(new) if name in cells else new
        return writers

    def _get_or_add(self, name: str) -> Tensor:
        if name not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[name] = torch.zeros((), dtype=torch.float64, device="cpu")
        return self._tensors[name]
