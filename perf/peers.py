"""Third-party optimizers, set to do the same arithmetic as ours and nothing more."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

from compiled_optim.tool.bench.errors import BenchError
from compiled_optim.tool.bench.rules import BenchRule

Factory = Callable[..., torch.optim.Optimizer]


def require(packages: Iterable[str]) -> None:
    missing = sorted(name for name in packages if importlib.util.find_spec(name) is None)
    if missing:
        command = "pip install --no-deps -r perf/requirements.txt"
        raise BenchError(f"{', '.join(missing)} not installed; run: {command}")


def _timm_class(name: str) -> type[torch.optim.Optimizer]:
    """Load it from timm's folder of optimizers alone, as `import timm` needs torchvision."""
    if "timm_optim" not in sys.modules:
        require(["timm"])
        package = types.ModuleType("timm_optim")
        package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
        sys.modules["timm_optim"] = package
    module = importlib.import_module(f"timm_optim.{name.lower()}")
    return getattr(module, "AdamWLegacy" if name == "AdamW" else name)


def _both_forms(name: str, factory: Factory) -> dict[str, Factory]:
    return {
        name: partial(factory, foreach=False),
        f"{name} foreach": partial(factory, foreach=True),
    }


def _lars_options(rule: BenchRule) -> dict[str, float]:
    return {key: rule.options[key] for key in ("lr", "momentum", "weight_decay")}


def timm_peers(rule: BenchRule) -> dict[str, Factory]:
    if rule.name == "Lamb":
        options = rule.options | {"bias_correction": False, "max_grad_norm": None}
        return _both_forms("timm", partial(_timm_class("Lamb"), **options))
    if rule.name in ("AdamW", "Lion"):
        return _both_forms("timm", partial(_timm_class(rule.name), **rule.options))
    return _both_forms(
        "timm", partial(_timm_class("Lars"), **_lars_options(rule), trust_coeff=0.02)
    )


def pytorch_optimizer_peers(rule: BenchRule) -> dict[str, Factory]:
    import pytorch_optimizer

    if rule.name == "Lamb":
        # Despite its name, adam_debias=True is what turns the bias correction off.
        options = rule.options | {"weight_decouple": False, "adam_debias": True}
        factory = partial(pytorch_optimizer.Lamb, **options)
    else:  # it leaves vectors unscaled, which saves it some work
        factory = partial(pytorch_optimizer.LARS, **_lars_options(rule), trust_coefficient=0.02)
    return _both_forms("pytorch_optimizer", factory)


def both_packages(rule: BenchRule) -> dict[str, Factory]:
    """For ADOPT, MARS and Adan. timm's MARS has only a loop."""
    import pytorch_optimizer

    timms = partial(_timm_class(rule.name.title()), **rule.options)
    others = partial(getattr(pytorch_optimizer, rule.name), **rule.options)
    forms = {"timm": timms} if rule.name == "MARS" else _both_forms("timm", timms)
    return forms | _both_forms("pytorch_optimizer", others)


def kron_peers(rule: BenchRule) -> dict[str, Factory]:
    """timm's passes its products to torch.compile, which is not always the faster way."""
    import pytorch_optimizer

    def uncompiled(params: list[torch.Tensor]) -> torch.optim.Optimizer:
        optimizer = _timm_class("Kron")(params, **rule.options)
        for name in ("_calc_A_and_conjB", "_q_terms", "_precond_grad", "_balance_Q"):
            setattr(optimizer, name, getattr(sys.modules["timm_optim.kron"], name))
        return optimizer

    options = dict(rule.options)
    options["pre_conditioner_update_probability"] = options.pop("preconditioner_update_probability")
    return {
        "timm": partial(_timm_class("Kron"), **rule.options),
        "timm uncompiled": uncompiled,
        "pytorch_optimizer": partial(pytorch_optimizer.Kron, **options),
    }


def torch_default(rule: BenchRule) -> Factory:
    return partial(getattr(torch.optim, rule.name), **rule.options)


def torch_fused(rule: BenchRule, **keywords: bool) -> Factory:
    return partial(getattr(torch.optim, rule.name), **rule.options, fused=True, **keywords)


def heavyball_adamw(rule: BenchRule) -> Factory:
    import heavyball

    return partial(heavyball.AdamW, **rule.options, betas=(0.9, 0.999))


def heavyball_soap(rule: BenchRule) -> Factory:
    import heavyball

    same = dict(betas=(0.95, 0.95), max_precond_dim=10000, merge_dims=False)
    return partial(heavyball.SOAP, **rule.options, precondition_frequency=rule.period, **same)


def adamw_8_bit(rule: BenchRule) -> dict[str, Factory]:
    def construct(package: str, params: list[torch.Tensor]) -> torch.optim.Optimizer:
        return importlib.import_module(f"{package}.optim").AdamW8bit(params, **rule.options)

    return {package: partial(construct, package) for package in ("torchao", "bitsandbytes")}


def torch_compiled_step(rule: BenchRule, params: list[torch.Tensor]) -> Callable[[], object]:
    optimizer = getattr(torch.optim, rule.name)(params, **rule.options)
    return torch.compile(optimizer.step)
