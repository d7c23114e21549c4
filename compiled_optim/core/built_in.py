"""What the classes that replace another package's add to `RuleOptimizer`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from compiled_optim.engine.groups import Group

from .rule_optimizer import RuleOptimizer
from .validation import Ranges, check_options, plain


class BuiltIn(RuleOptimizer):
    # Where the class accepts other numbers than their names usually allow.
    _ranges: ClassVar[Ranges] = {}

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        check_options(group, defaults, read, cls._ranges)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group.update(plain_options(param_group, self.defaults))
        super().add_param_group(param_group)


def plain_options(group: Group, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The group's options without arrays: a step follows only numbers, tensors and sequences."""
    return {
        name: plain(group.get(name, default))
        for name, default in defaults.items()
        if isinstance(default, tuple) or not hasattr(group.get(name, default), "numel")
    }


def caution_option(caution: bool, cautious_decay: bool = False) -> dict[str, bool]:
    """torch.distributed.checkpoint demands every key of a group, so these exist only if set."""
    given = {"caution": caution, "cautious_decay": cautious_decay}
    return {name: True for name, is_set in given.items() if is_set}
