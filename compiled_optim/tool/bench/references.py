"""The public optimizers that ours reproduce, in each of the forms that could be the fastest."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .rules import BenchRule, for_training

ReferenceFactory = Callable[[Sequence[Tensor]], Any]
# One implementation of an optimizer: the module that has its class, and the keywords that pick it.
_Form = tuple[str, dict[str, Any]]

FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
ONE_FORM = ("Muon", "SparseAdam")
# The packages that have the optimizers which torch lacks. None of them is a dependency.
PACKAGES = {
    "Lion": "lion_pytorch",
    "AdamWScheduleFree": "schedulefree",
    "Prodigy": "prodigyopt",
    "AdEMAMix": "pytorch_optimizer",
    "NorMuon": "pytorch_optimizer",
    "SOAP": "pytorch_optimizer",
}


def references(rule: BenchRule, device: torch.device) -> dict[str, ReferenceFactory]:
    """By the name of each form. Empty if the rule has no reference, or it is not installed."""
    return {
        name: partial(_construct, module, rule.name, rule.options | keywords)
        for name, (module, keywords) in _forms(rule.name, device).items()
    }


def _forms(name: str, device: torch.device) -> dict[str, _Form]:
    if name in PACKAGES:
        return _forms_in_package(name, PACKAGES[name])
    if not hasattr(torch.optim, name):
        return {}
    if name in ONE_FORM or (name == "Adagrad" and device.type == "cuda"):
        return {"torch": ("torch.optim", {})}
    if name in FUSED:
        return {"torch": ("torch.optim", {}), "torch fused": ("torch.optim", {"fused": True})}
    return _loop_and_foreach("torch", "torch.optim")


def _forms_in_package(name: str, package: str) -> dict[str, _Form]:
    if find_spec(package) is None:
        return {}
    if name == "AdEMAMix":
        return _loop_and_foreach(package, package, alpha=2.0, weight_decouple=True)
    if name == "Lion":
        return {package: (package, {}), f"{package} foreach": (f"{package}.foreach", {})}
    if name in ("Prodigy", "SOAP"):
        return {package: (package, {})}
    return _loop_and_foreach(package, package)


def _loop_and_foreach(label: str, module: str, **more: Any) -> dict[str, _Form]:
    return {
        label: (module, {"foreach": False, **more}),
        f"{label} foreach": (module, {"foreach": True, **more}),
    }


def _construct(module: str, name: str, options: dict[str, Any], params: Sequence[Tensor]) -> Any:
    given = [{"params": params, "use_muon": True}] if name == "NorMuon" else params
    return for_training(getattr(importlib.import_module(module), name)(given, **options))
