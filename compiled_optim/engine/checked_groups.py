"""Recognises what a scheduler does to groups, which needs neither a check nor a new program.

Checking a group and asking its questions again would cost several times a small model's step.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from compiled_optim.compiler.setting import Answers

Entries = Mapping[str, Any]

# Every optimizer takes any float between 0 and 1 for these.
SCHEDULED = frozenset({"lr", "betas", "momentum", "weight_decay"})


class CheckedGroups:
    """What the groups held when they were last known to be valid, and to give `answers`."""

    def __init__(self, groups: Sequence[Entries], answers: Sequence[Answers]) -> None:
        options = [{question[1] for question in own if question[0] == "option"} for own in answers]
        # A list can change with nothing in its group being replaced.
        self.has_list_option = any(
            isinstance(group.get(name), list)
            for group, names in zip(groups, options, strict=True)
            for name in names
        )
        self._free = [SCHEDULED - names for names in options]
        self._held: list[Entries] = []

    def remember(self, options: Iterable[Entries], settings: Entries) -> None:
        """Keep copies of the groups without their parameters, and the settings' numbers.

        While a number is held here, no other can take its address and pass for it.
        """
        self._held, self._settings = [*options], [*settings.values()]

    def are_rescheduled(self, groups: Sequence[Entries]) -> bool:
        """Whether only scheduled numbers have changed since, and to usual values."""
        return len(groups) == len(self._held) and all(map(_follows, groups, self._held, self._free))


def _follows(group: Entries, before: Entries, free: Collection[str]) -> bool:
    if len(group) != len(before) + 1:
        return False
    for name, old in before.items():
        if (new := group.get(name, before)) is not old and not (name in free and _moves(old, new)):
            return False
    return True


def _moves(old: Any, new: Any) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_moves, old, new))
    # A number that leaves 0 may need state that it did not have.
    return type(old) is type(new) is float and old != 0 and 0 < new < 1
