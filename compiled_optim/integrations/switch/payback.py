"""Keeps the switch from slowing down a script that builds many short-lived optimizers.

Our step first has to build buffers and tables, which pays only if the optimizer lasts. So the first
few optimizers of a kind get our step on trust, and while none of them has lasted, further ones
start with torch's. All of this is counted and nothing is timed, so that runs repeat exactly.
"""

from collections import Counter
from typing import Any

# After this many of our steps, an optimizer has repaid what was built for it.
PAYBACK_STEPS = 100
_MAX_TRUSTED = 4

# For each kind, how many optimizers have got our step on trust and have not yet repaid it.
_debts: Counter[object] = Counter()
# For each kind, the delegate of the last short-lived optimizer, which the next one can reuse.
_spares: dict[object, Any] = {}


def ask_for_trust(kind: object) -> bool:
    """Return whether one more optimizer of this kind may have our step from the start."""
    if _debts[kind] >= _MAX_TRUSTED:
        return False
    _debts[kind] += 1
    return True


def repay(kind: object) -> None:
    if _debts[kind] > 0:
        _debts[kind] -= 1


def forget_debts() -> None:
    _debts.clear()


def keep_spare(kind: object, delegate: Any) -> None:
    _spares[kind] = delegate


def take_spare(kind: object) -> Any:
    """Return the spare delegate of this kind, or None."""
    return _spares.pop(kind, None)


def drop_spares() -> None:
    _spares.clear()
