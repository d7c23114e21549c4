"""Keeps ranks on the same arithmetic: all compiled or all eager, changing over at the same step.

They talk through the process group's key-value store. A collective would hang wherever only some
ranks have this optimizer.
"""

import collections
import hashlib
import warnings

from compiled_optim._torch import private

_COMPILED = "compiled"
# A rank's host may be this many steps ahead of another's, as its GPU's queue allows.
_STEPS_OF_NOTICE = 16
# How many change-overs each topic has had.
_uses: collections.Counter[str] = collections.Counter()


class RankAgreement:
    def __init__(self, label: str) -> None:
        self._label = label
        # What the keys in the store start with.
        self._topic = ""
        # The change-over that is under way, and the steps that have been taken since it began.
        self._round: str | None = None
        self._steps = 0
        self._is_awaited = False

    def count_step(self) -> None:
        self._steps += 1

    def turn_to(self, programs: str) -> None:
        """One rank alone may plan the same programs anew, which must not start another round."""
        digest = hashlib.sha256(f"{self._label}{programs}".encode()).hexdigest()[:16]
        if (topic := f"compiled_optim/{digest}") != self._topic:
            self._report()
            self._topic, self._round = topic, None

    def claim(self, problem: str | None) -> str | None:
        """The first rank to speak decides. Return its problem, or None if it runs compiled."""
        if (store := private.shared_store()) is None:
            return problem
        decision = store.compare_set(f"{self._topic}/mode", "", problem or _COMPILED).decode()
        if self._round and decision == _COMPILED:
            # This rank has waited for its kernels, so the others must follow at once.
            store.set(f"{self._round}/step", str(self._steps))
        self._report()
        self._round = None
        return None if decision == _COMPILED else str(decision)

    def is_time(self, is_ready: bool) -> bool:
        """Called before each step. Whether to stop running eagerly."""
        if (store := private.shared_store()) is None:
            return is_ready
        if self._round is None:
            _uses[self._topic] += 1
            self._round, self._steps = f"{self._topic}/{_uses[self._topic]}", 0
            store.add(f"{self._round}/building", 1)
            self._is_awaited = True
        if is_ready:
            self._report()
        key = f"{self._round}/step"
        # Ranks that exchange gradients have all begun by now, and so been counted.
        has_waited = is_ready and self._steps >= _STEPS_OF_NOTICE
        if has_waited and store.add(f"{self._round}/building", 0) == 0:
            store.compare_set(key, "", str(self._steps + _STEPS_OF_NOTICE))
        if not store.check([key]):
            return False
        late = self._steps - int(store.get(key))
        if late < 0:
            return False
        self._report()
        self._round = None
        if late:
            message = f"this rank changes to compiled steps {late} steps after another"
            warnings.warn(message, stacklevel=1)
        return True

    def _report(self) -> None:
        """Say that nobody need wait for this rank."""
        if self._is_awaited and (store := private.shared_store()) is not None:
            self._is_awaited = False
            store.add(f"{self._round}/building", -1)
