"""PyTorch optimizers that compile once for every model and run over flat buffers.

Every optimizer is a `torch.optim.Optimizer`. In the equations, p is a parameter, g its gradient,
‖·‖ the L2 norm of a whole tensor, and t the number of updates that the tensor has had, counting
this one. State starts at zero.

Each class gives the numbers of *the original code*, which is the implementation that it replaces
and that its description names: a class of `torch.optim`, of another package or of a research
repository. A "quirk" is an oddity of that code which shapes results, and is kept. A "departure" is
a defect of it that is fixed.

A class with the name of one in `torch.optim` is a subclass of that one, with its arguments,
defaults and state keys, so checkpoints cross both ways. It takes complex parameters wherever
torch's does. It keeps `step` on the parameter's device, and takes a few numbers that only newer
releases of torch refuse, such as a `dampening` above 1.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .checkpoints.planner import LoadPlanner
    from .core.in_backward import step_in_backward
    from .core.rule_optimizer import RuleOptimizer
    from .graphs import capture_step, graphed
    from .integrations.convert import convert
    from .integrations.create import create
    from .integrations.gradients import clip_grad_norm_
    from .integrations.switch import enable
    from .integrations.trainer import use_in_trainer
    from .optimizers import (
        ADOPT,
        AGC,
        ASGD,
        LARS,
        MARS,
        SGD,
        SGDLARS,
        SOAP,
        Adadelta,
        Adafactor,
        Adagrad,
        Adalite,
        Adam,
        Adamax,
        AdamW,
        AdamWScheduleFree,
        Adan,
        AdEMAMix,
        Bias,
        DeltaAdaGrad,
        Kron,
        Lamb,
        Lion,
        Muon,
        NAdam,
        NorMuon,
        OverlapSGD,
        Prodigy,
        RAdam,
        RescaleAdam,
        RMSprop,
        Rprop,
        Scale,
        SparseAdam,
        SparseLamb,
        get_ordered_params,
        unitwise_norm,
    )
    from .rules import transforms
    from .rules.chain import chain
    from .rules.step import Step
    from .tool.profiler import profile

__version__ = "0.3.0"

__all__ = [
    "ADOPT",
    "AGC",
    "ASGD",
    "LARS",
    "MARS",
    "SGD",
    "SGDLARS",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adalite",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "Bias",
    "DeltaAdaGrad",
    "Kron",
    "Lamb",
    "Lion",
    "LoadPlanner",
    "Muon",
    "NAdam",
    "NorMuon",
    "OverlapSGD",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RescaleAdam",
    "Rprop",
    "RuleOptimizer",
    "Scale",
    "SparseAdam",
    "SparseLamb",
    "Step",
    "capture_step",
    "chain",
    "clip_grad_norm_",
    "convert",
    "create",
    "enable",
    "get_ordered_params",
    "graphed",
    "profile",
    "step_in_backward",
    "transforms",
    "unitwise_norm",
    "use_in_trainer",
]

# Each name is imported at its first use, so that `compiled-optim run` starts without torch.
# These are the ones that are not in `optimizers`.
_HOMES = {
    "LoadPlanner": "checkpoints.planner:LoadPlanner",
    "RuleOptimizer": "core.rule_optimizer:RuleOptimizer",
    "Step": "rules.step:Step",
    "capture_step": "graphs:capture_step",
    "chain": "rules.chain:chain",
    "clip_grad_norm_": "integrations.gradients:clip_grad_norm_",
    "convert": "integrations.convert:convert",
    "create": "integrations.create:create",
    "enable": "integrations.switch:enable",
    "graphed": "graphs:graphed",
    "profile": "tool.profiler:profile",
    "step_in_backward": "core.in_backward:step_in_backward",
    "transforms": "rules.transforms",
    "use_in_trainer": "integrations.trainer:use_in_trainer",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, _, member = _HOMES.get(name, f"optimizers:{name}").partition(":")
        found = import_module(f"{__name__}.{module}")
        return globals().setdefault(name, getattr(found, member) if member else found)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
