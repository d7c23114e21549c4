"""The rules that can be measured: their settings, and the fewest bytes that a step must move."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import compiled_optim as co
from compiled_optim.bench.backward import backward_stepping
from compiled_optim.bench.errors import require_known
from compiled_optim.bench.shapes import Workload, byte_count
from compiled_optim.bench.timing import Action, Contender, stepping

IN_BACKWARD = ("OverlapSGD", "Adalite")


@dataclass(frozen=True)
class Rule:
    """`transfers` counts the reads and writes of each element that no implementation can avoid,
    if a row fits in cache but a tensor does not, and no sum is carried over from the last step."""

    name: str
    options: dict[str, Any]
    state_tensors: int
    transfers: int
    reason: str

    def floor_bytes(self, specs: Sequence[Tensor]) -> int:
        total = self.transfers * byte_count(specs)
        if self.name == "Adalite":
            total += 3 * byte_count(spec for spec in specs if spec.dim() != 2)
        return total

    def optimizer(self, params: Sequence[Tensor], **keywords: Any) -> Any:
        options = self.options | keywords
        if self.name == "LARS":
            return co.LARS(co.AdamW(params, **options), compile=keywords.get("compile"))
        if self.name == "AGC":
            return co.AGC(params, co.SGD(params, **options), compile=keywords.get("compile"))
        if self.name in IN_BACKWARD:
            optimizer = getattr(co, self.name)(nn.ParameterList(params), **options)
            optimizer.init()
            return optimizer
        return getattr(co, self.name)(params, **options)

    def step(self, params: Sequence[Tensor], **keywords: Any) -> Action:
        """The whole step of a new optimizer, for a rule that steps after backward."""
        optimizer = self.optimizer(params, **keywords)
        if self.name == "DeltaAdaGrad":
            loss = torch.ones((), device=params[0].device)
            return lambda: optimizer.step(loss=loss)
        return optimizer.step

    def contender(self, params: Sequence[Tensor], workload: Workload, **keywords: Any) -> Contender:
        if self.name in IN_BACKWARD:
            return backward_stepping(self.optimizer(params, **keywords).step, params, workload)
        return stepping(self.step(params, **keywords), params, workload)


_DECAYED = {"lr": 1e-3, "weight_decay": 0.01}
_MOMENTUM = _DECAYED | {"momentum": 0.9}

# p is the weight, g the gradient, and m, v and S are state. "then" starts a new pass, which has
# to wait for a sum over the whole tensor.
_TABLE = (
    Rule("SGD", _MOMENTUM, 1, 5, "read p g m, write p m"),
    Rule("Adam", _DECAYED, 2, 7, "read p g m v, write p m v"),
    Rule("AdamW", _DECAYED, 2, 7, "read p g m v, write p m v"),
    Rule("Adagrad", {"lr": 1e-3}, 1, 5, "read p g S, write p S"),
    Rule("Lamb", _DECAYED, 2, 10, "read p g m v, write m v for ‖p‖, ‖u‖; then read p m v, write p"),
    Rule("SparseLamb", _DECAYED | {"sparse": True}, 2, 10, "as Lamb, with every row active"),
    Rule("SGDLARS", _MOMENTUM | {"clip": False}, 1, 7, "read p g for their norms; then as SGD"),
    Rule("LARS", _DECAYED, 2, 9, "around AdamW: read p g for their norms; then as AdamW"),
    Rule("AGC", _MOMENTUM, 1, 7, "around SGD: read p g for column norms; then as SGD"),
    Rule("DeltaAdaGrad", {"lr": 1e-3}, 1, 7, "read g S for ‖g‖, ΣS; then as Adagrad"),
    Rule("RescaleAdam", {"min_scale": 0.01}, 0, 4, "read p g for ‖p‖, ⟨g,p⟩; then read, write p"),
    Rule("OverlapSGD", {"lr": 1e-3}, 0, 3, "read p g, write p"),
    Rule(
        "Adalite",
        {"lr": 1e-4},
        1,
        5,
        "read p g for all sums; then read p g, write p (3 more for v, except in a matrix)",
    ),
)
RULES = {rule.name: rule for rule in _TABLE}


def find_rule(name: str) -> Rule:
    name = next((known for known in RULES if known.lower() == name.lower()), name)
    require_known("rule", name, RULES)
    return RULES[name]
