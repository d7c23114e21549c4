"""Recognises what a scheduler does to groups, which needs neither a check nor a new program.

Checking a group and asking its questions again would cost several times a small model's step.
"""

from collections.abc import Collection
from typing import Any

from .groups import Group

# Every optimizer takes any float between 0 and 1 for these.
SCHEDULED = frozenset({"lr", "betas", "momentum", "weight_decay"})
_MISSING = object()


def is_only_rescheduled(group: Group, before: Group, schedulable: Collection[str]) -> bool:
    """Whether only `schedulable` numbers have changed, to usual values. `before` lacks "params"."""
    if len(group) != len(before) + 1:
        return False
    for name, old in before.items():
        new = group.get(name, _MISSING)
        if new is not old and not (name in schedulable and _is_usual_change(old, new)):
            return False
    return True


def _is_usual_change(old: Any, new: Any) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_is_usual_change, old, new))
    # A number that leaves 0 may need state that it did not have.
    return type(old) is type(new) is float and old != 0 and 0 < new < 1
