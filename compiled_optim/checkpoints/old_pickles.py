"""Opens optimizers that earlier releases pickled whole. A pickle names each class's module."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from .other_codes import has_format_1

# Where a class lay in 0.1.0 or 0.2.0, and where it is now.
_MOVED_MODULES = {
    "compiled_optim.optimizers.buffer_averages": "compiled_optim.core.buffer_averages",
    "compiled_optim.optimizers.rule_optimizer": "compiled_optim.core.rule_optimizer",
}


def register_moved_modules() -> None:
    """Python imports a module's package first, so `optimizers` calls this in time."""
    for old, new in _MOVED_MODULES.items():
        sys.modules[old] = import_module(new)


def upgrade(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A `RuleOptimizer`'s pickled attributes, with today's names."""
    upgraded = {"_buffer_averages": None, "_notes": None, **attributes}
    if "fused_unscale" in upgraded:  # 0.1.0
        upgraded["_fused_unscale"] = upgraded.pop("fused_unscale")
    return upgraded


def has_old_codes(state: Mapping[Any, Any]) -> bool:
    """Whether any state has the 8-bit layout of 0.1.0, which only a load converts."""
    return any(isinstance(entry, dict) and has_format_1(entry) for entry in state.values())
