from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim.compiler.program import GradientTransform
from compiled_optim.core.keywords import Number
from compiled_optim.core.validation import check_choice, check_number
from compiled_optim.core.wrapper import Wrapper
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.groups import Group
from compiled_optim.rules.agc import agc, unit_of

Units = Literal["legacy", "output"]
_UNITS = ("legacy", "output")


def unitwise_norm(x: Tensor, units: Units = "legacy") -> Tensor:
    """The L2 norm of each unit of a tensor, as `AGC` takes it (Brock et al., arXiv:2102.06171).

    The result is shaped to broadcast against `x`. A vector is one unit.

    Args:
        x: The tensor.
        units: With "output" each `x[i]` is a unit, as in the paper and timm. "legacy" does that
            only for a 4-D tensor, and reduces any other over its first dimension.
    """
    check_choice("units", units, _UNITS)
    if x.ndim < 2:
        return torch.linalg.vector_norm(x)
    dims = list(range(1, x.ndim)) if unit_of(x.ndim, units) == "slice" else [0]
    return torch.linalg.vector_norm(x, dim=dims, keepdim=True)


class AGC(Wrapper):
    """Adaptive gradient clipping (Brock et al., arXiv:2102.06171), unit by unit.

        limit = clipping·max(‖p‖ᵤ, eps)
        g′ = g·limit / max(‖g‖ᵤ, 1e-6)        where ‖g‖ᵤ > limit

    ‖·‖ᵤ is `unitwise_norm`. It follows kayuksel/genmeta-vs-nevergrad, and is a wrapper as `LARS`
    is.

    Quirk: `units="legacy"` is the default. Departures: the wrapped optimizer's `eps` does not
    replace AGC's; any device works; a gradient may be missing.

    Args:
        params: The parameters whose gradients are clipped.
        optim: Any optimizer, which then steps. It may hold more parameters: the paper leaves the
            classifier unclipped.
        clipping: The largest ratio of a unit's gradient to its weight.
        eps: The least norm that a unit's weight counts for.
        units: "legacy" or "output"; see `unitwise_norm`.
        compile: As for every optimizer. Around one of this package's, None keeps its setting and
            any other value replaces it.
    """

    _SETTINGS = (*Wrapper._SETTINGS, "_clipped", "clipping", "eps", "units")

    def __init__(
        self,
        params: Iterable[Any],
        optim: Optimizer,
        clipping: Number = 1e-2,
        eps: Number = 1e-3,
        *,
        units: Units = "legacy",
        compile: Compile = None,
    ) -> None:
        self._clipped = list(dict.fromkeys(_tensors(params)))
        if not self._clipped:
            raise ValueError("AGC got no parameters: has the optimizer used up the same generator?")
        self.clipping = clipping
        self.eps = eps
        self.units = units
        self._ids = frozenset(map(id, self._clipped))
        super().__init__(optim, compile)

    def _transform(self) -> tuple[GradientTransform, dict[str, Any]]:
        numbers = {"clipping": self.clipping, "eps": self.eps}
        for name, value in numbers.items():
            check_number(name, value)
        check_choice("units", self.units, _UNITS)
        return GradientTransform(agc, (("units", self.units),), tuple(numbers), self._ids), numbers

    def _foreign_groups(self) -> list[Group]:
        return [{"params": self._clipped}]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ids = frozenset(map(id, self._clipped))


def _tensors(params: Iterable[Any]) -> Iterable[Tensor]:
    """The tensors among parameters, named parameters or groups."""
    for item in [params] if isinstance(params, Tensor) else params:
        if isinstance(item, dict):
            yield from _tensors(item["params"])
        elif isinstance(tensor := item[-1] if isinstance(item, tuple) else item, Tensor):
            yield tensor
        else:
            raise TypeError(f"AGC clips tensors, not {type(item).__name__}")
