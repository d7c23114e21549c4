"""The rules that can be measured: their settings, and the fewest bytes that a step must move."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import compiled_optim as co

from .backward import backward_stepping
from .errors import require_known
from .shapes import Workload, byte_count
from .sparse import listed_rows, sparse_stepping
from .timing import Action, Contender, stepping

IN_BACKWARD = ("OverlapSGD", "Adalite")
# torch's Muon takes nothing else, and only tables get sparse gradients.
MATRICES_ONLY = ("Muon", "NorMuon", "SparseAdam")


def for_training(optimizer: Any) -> Any:
    """A schedule-free optimizer steps only in its training mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


@dataclass(frozen=True)
class BenchRule:
    """How one of our optimizers is built and stepped in a benchmark."""

    name: str
    options: dict[str, Any]
    # The size of its state, as a multiple of that of the weights.
    state_tensors: int
    # The reads and writes of each element that no implementation can avoid, assuming that a row
    # fits in cache but a tensor does not, and that no sum is carried over from the last step.
    transfers: int
    # Which reads and writes those are.
    reason: str
    # The first steps, which differ from all later ones and are not timed.
    warmup: int = 1
    # The steps after which its periodic work repeats.
    period: int = 1

    def select(self, specs: Sequence[Tensor]) -> list[Tensor]:
        """The tensors of a model that this rule is measured on."""
        return [spec for spec in specs if spec.dim() == 2 or self.name not in MATRICES_ONLY]

    def floor_bytes(self, specs: Sequence[Tensor]) -> int:
        if self.name == "SparseAdam":
            specs = [spec[: listed_rows(spec)] for spec in specs]
        total = self.transfers * byte_count(specs)
        if self.name == "Adalite":  # only its matrices have a factored second moment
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
        if self.name in ("Muon", "NorMuon"):
            groups = [
                {"params": [p for p in params if (p.dim() >= 2) == use_muon], "use_muon": use_muon}
                for use_muon in (True, False)
            ]
            return getattr(co, self.name)([group for group in groups if group["params"]], **options)
        return for_training(getattr(co, self.name)(params, **options))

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
        return self.stepping(self.step(params, **keywords), params, workload)

    def stepping(self, step: Action, params: Sequence[Tensor], workload: Workload) -> Contender:
        """Anyone's `step`, on the kind of gradients that this rule takes."""
        make = sparse_stepping if self.name == "SparseAdam" else stepping
        return replace(make(step, params, workload), period=self.period)


_DECAYED = {"lr": 1e-3, "weight_decay": 0.01}
_MOMENTUM = _DECAYED | {"momentum": 0.9}

# p is the weight, g the gradient, and m, v and S are state. "then" starts a new pass, which has
# to wait for a sum over the whole tensor.
_TABLE = (
    BenchRule("SGD", _MOMENTUM, 1, 5, "read p g m, write p m"),
    BenchRule("Adam", _DECAYED, 2, 7, "read p g m v, write p m v"),
    BenchRule("AdamW", _DECAYED, 2, 7, "read p g m v, write p m v"),
    BenchRule("Adagrad", {"lr": 1e-3}, 1, 5, "read p g S, write p S"),
    BenchRule(
        "Lamb", _DECAYED, 2, 10, "read p g m v, write m v for ‖p‖, ‖u‖; then read p m v, write p"
    ),
    BenchRule("SparseLamb", _DECAYED | {"sparse": True}, 2, 10, "as Lamb, with every row active"),
    BenchRule(
        "SGDLARS", _MOMENTUM | {"clip": False}, 1, 7, "read p g for their norms; then as SGD"
    ),
    BenchRule("LARS", _DECAYED, 2, 9, "around AdamW: read p g for their norms; then as AdamW"),
    BenchRule("AGC", _MOMENTUM, 1, 7, "around SGD: read p g for column norms; then as SGD"),
    BenchRule("DeltaAdaGrad", {"lr": 1e-3}, 1, 7, "read g S for ‖g‖, ΣS; then as Adagrad"),
    BenchRule(
        "RescaleAdam", {"min_scale": 0.01}, 0, 4, "read p g for ‖p‖, ⟨g,p⟩; then read, write p"
    ),
    BenchRule("OverlapSGD", {"lr": 1e-3}, 0, 3, "read p g, write p"),
    BenchRule(
        "Adalite",
        {"lr": 1e-4},
        1,
        5,
        "read p g for all sums; then read p g, write p (3 more for v, except in a matrix)",
    ),
    BenchRule("RMSprop", {"lr": 1e-3}, 1, 5, "read p g v, write p v"),
    BenchRule("RAdam", {"lr": 1e-3}, 2, 7, "as Adam, from its sixth step", warmup=6),
    BenchRule("NAdam", {"lr": 1e-3}, 2, 7, "as Adam"),
    BenchRule("Adamax", {"lr": 1e-3}, 2, 7, "as Adam"),
    BenchRule("Adadelta", {"lr": 1.0}, 2, 7, "read p g and two averages, write p and both"),
    BenchRule("ASGD", {"lr": 1e-3, "t0": 0.0}, 1, 5, "read p g and the average, write p and it", 3),
    BenchRule(
        "Rprop", {"lr": 1e-3}, 2, 7, "read p g, the last g and the step size; write all but g"
    ),
    # The row and column factors of a 1 x 1 convolution are each as large as it is.
    BenchRule(
        "Adafactor", {"lr": 1e-2}, 2, 6, "read p g for sums; then g for ‖u‖; then p g, write p"
    ),
    BenchRule("SparseAdam", {"lr": 1e-3}, 2, 7, "as Adam, in the rows that the gradient lists"),
    BenchRule("Muon", _DECAYED, 1, 5, "as SGD; its matrix products take far longer than that"),
    BenchRule("NorMuon", _DECAYED, 1, 5, "as Muon"),
    # A transformer's factors and bases are about eight times as large as its matrices.
    BenchRule("SOAP", _DECAYED, 10, 7, "as Adam; its matrix products take far longer", period=10),
    BenchRule("Kron", _DECAYED, 5, 5, "as SGD; its matrix products take far longer than that"),
    BenchRule("Lion", _DECAYED, 1, 5, "read p g m, write p m"),
    BenchRule("AdEMAMix", _DECAYED, 3, 9, "read p g m z v, write p m z v"),
    BenchRule("ADOPT", _DECAYED, 2, 7, "as Adam, from its second step", warmup=2),
    BenchRule("MARS", _DECAYED, 3, 11, "read g and its last value for ‖c‖; then as Adam, and that"),
    BenchRule("Adan", _DECAYED, 4, 11, "read p g m d v and the last g, write all but g"),
    BenchRule("AdamWScheduleFree", _DECAYED, 2, 7, "read p g z v, write p z v"),
    # The gradients never change, so without a limit its step size would overflow.
    BenchRule(
        "Prodigy",
        {"lr": 1.0, "growth_rate": 1.001},
        4,
        12,
        "read p g p₀ s, write s for the step size; then as Adam",
    ),
)
RULES = {rule.name: rule for rule in _TABLE}


def find_rule(name: str) -> BenchRule:
    name = next((known for known in RULES if known.lower() == name.lower()), name)
    require_known("rule", name, RULES)
    return RULES[name]
