"""Keeps ranks on the same arithmetic: all compiled or all eager, changing over at the same step.

They talk through the process group's key-value store. A collective would hang wherever only some
ranks have this optimizer.
"""

import collections
import hashlib
import warnings

from .._torch import private

_COMPILED = "compiled"
# A rank's host may be this many steps ahead of another's, as its GPU's queue allows.
_NOTICE = 16
_uses: collections.Counter[str] = collections.Counter()


class Agreement:
    def __init__(self, label: str) -> None:
        self._label, self._topic = label, ""

    def turn_to(self, programs: str) -> None:
        self._topic = hashlib.sha256(f"{self._label}{programs}".encode()).hexdigest()[:16]
        self._round: str | None = None
        self._steps, self._has_reported = 0, False

    def claim(self, problem: str | None) -> str | None:
        """The first rank to speak decides. Return its problem, or None if it runs compiled."""
        if (store := private.shared_store()) is None:
            return problem
        key = f"compiled_optim/{self._topic}/mode"
        decision = store.compare_set(key, "", problem or _COMPILED).decode()
        return None if decision == _COMPILED else str(decision)

    def is_time(self, is_ready: bool) -> bool:
        """Called once a step. Whether to stop running eagerly."""
        if (store := private.shared_store()) is None:
            return is_ready
        if self._round is None:
            _uses[self._topic] += 1
            self._round = f"compiled_optim/{self._topic}/{_uses[self._topic]}"
            store.add(f"{self._round}/building", 1)
        self._steps += 1
        if is_ready and not self._has_reported:
            self._has_reported = True
            store.add(f"{self._round}/building", -1)
        key = f"{self._round}/step"
        # Ranks that exchange gradients have all begun by now, and so been counted.
        if self._steps > _NOTICE and store.add(f"{self._round}/building", 0) == 0:
            store.compare_set(key, "", str(self._steps + _NOTICE))
        if not store.check([key]):
            return False
        late = self._steps - int(store.get(key))
        if late > 0:
            message = f"this rank changes to compiled steps {late} steps after the others"
            warnings.warn(message, stacklevel=1)
        return late >= 0
