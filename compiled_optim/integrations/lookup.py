"""Finds one of our optimizers by its name, and the keywords that it takes."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from compiled_optim import optimizers
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.keywords import Extras
from compiled_optim.core.rule_optimizer import RuleOptimizer

# Parameters are not enough to build these: they need another optimizer or a rule.
_INCOMPLETE = ("AGC", "LARS", "RuleOptimizer")


def find_class(name: Any) -> type[BaseOptimizer]:
    """The class for an optimizer's name, for a class, or for a rule."""
    if isinstance(name, type):
        if not issubclass(name, BaseOptimizer) or name.__name__ in _INCOMPLETE:
            raise TypeError(
                f"create cannot build {name.__module__}.{name.__name__}: give it a class of "
                "compiled_optim that needs only parameters, its name, or a rule"
            )
        return name
    if callable(name):
        return RuleOptimizer
    classes = _classes_by_lowercase_name()
    key = re.sub("[-_]", "", str(name).lower())
    if key not in classes:
        choices = ", ".join(sorted(classes))
        raise ValueError(f"there is no optimizer {name!r}; choose from {choices}")
    return classes[key]


def _classes_by_lowercase_name() -> dict[str, type[BaseOptimizer]]:
    classes = {}
    for name in optimizers.__all__:
        cls = getattr(optimizers, name)
        if isinstance(cls, type) and issubclass(cls, BaseOptimizer) and name not in _INCOMPLETE:
            classes[name.lower()] = cls
    return classes


def keywords_of(cls: type) -> set[str]:
    """The constructor's keywords. If a user's subclass takes `**kwargs`, its bases' count too."""
    keywords = set(Extras.__annotations__)
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        arguments = list(inspect.signature(vars(base)["__init__"]).parameters.values())
        # The first two are `self` and the parameters.
        keywords |= {each.name for each in arguments[2:] if each.kind is not each.VAR_KEYWORD}
        takes_kwargs = any(each.kind is each.VAR_KEYWORD for each in arguments)
        if not takes_kwargs or base.__module__.startswith("compiled_optim."):
            break
    if issubclass(cls, optimizers.SGDLARS):  # it passes its other keywords to an SGD
        keywords |= keywords_of(optimizers.SGD)
    return keywords


def check_keywords(cls: type, options: Mapping[str, Any]) -> None:
    accepted = keywords_of(cls)
    if unknown := options.keys() - accepted:
        choices = ", ".join(sorted(accepted))
        raise TypeError(f"{cls.__name__} has no option {min(unknown)!r}; it takes {choices}")
