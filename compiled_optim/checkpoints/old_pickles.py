"""Opens optimizers that earlier releases pickled whole. A pickle names each class's module."""

import sys
from importlib import import_module

# Where a class lay in 0.1.0 or 0.2.0, and where it is now.
_MOVED_MODULES = {
    "compiled_optim.optimizers.buffer_averages": "compiled_optim.core.buffer_averages",
    "compiled_optim.optimizers.rule_optimizer": "compiled_optim.core.rule_optimizer",
}


def register_moved_modules() -> None:
    """Python imports a module's package first, so `optimizers` calls this in time."""
    for old, new in _MOVED_MODULES.items():
        sys.modules[old] = import_module(new)
