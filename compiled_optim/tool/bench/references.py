"""The public optimizers that ours reproduce, in each of the forms that could be the fastest."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .rules import Rule, for_training

Factory = Callable[[Sequence[Tensor]], Any]

FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
ONE_FORM = ("Muon", "SparseAdam")
# None of these is a dependency.
PACKAGES = {
    "Lion": "lion_pytorch",
    "AdamWScheduleFree": "schedulefree",
    "Prodigy": "prodigyopt",
    **dict.fromkeys(("AdEMAMix", "NorMuon", "SOAP"), "pytorch_optimizer"),
}


def references(rule: Rule, device: torch.device) -> dict[str, Factory]:
    """By the name of each form. Empty if the rule has no reference, or it is not installed."""
    return {
        name: partial(_construct, module, rule.name, rule.options | keywords)
        for name, (module, keywords) in _forms(rule.name, device).items()
    }


def _forms(name: str, device: torch.device) -> dict[str, tuple[str, dict[str, Any]]]:
    if package := PACKAGES.get(name):
        if find_spec(package) is None:
            return {}
        if name == "AdEMAMix":
            return _loop_and_foreach(package, package, alpha=2.0, weight_decouple=True)
        if name == "Lion":
            return {package: (package, {}), f"{package} foreach": (f"{package}.foreach", {})}
        return (
            {package: (package, {})}
            if name in ("Prodigy", "SOAP")
            else _loop_and_foreach(package, package)
        )
    if not hasattr(torch.optim, name):
        return {}
    if name in ONE_FORM or (name, device.type) == ("Adagrad", "cuda"):
        return {"torch": ("torch.optim", {})}
    if name in FUSED:
        return {"torch": ("torch.optim", {}), "torch fused": ("torch.optim", {"fused": True})}
    return _loop_and_foreach("torch", "torch.optim")


def _loop_and_foreach(
    label: str, module: str, **more: Any
) -> dict[str, tuple[str, dict[str, Any]]]:
    return {
        label: (module, {"foreach": False, **more}),
        f"{label} foreach": (module, {"foreach": True, **more}),
    }


def _construct(module: str, name: str, options: dict[str, Any], params: Sequence[Tensor]) -> Any:
    given = [{"params": params, "use_muon": True}] if name == "NorMuon" else params
    return for_training(getattr(importlib.import_module(module), name)(given, **options))
