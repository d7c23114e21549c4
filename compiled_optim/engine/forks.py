"""Lets a forked child step: it inherits locks and thread pools, but none of their threads."""

import os
import threading
import weakref
from typing import Any

from compiled_optim._torch import private

_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def renew_lock_in_child(owner: Any) -> None:
    """Have a forked child replace `owner.lock`."""
    _owners.add(owner)


def _in_child() -> None:
    for owner in _owners:
        owner.lock = threading.RLock()


if os.name == "posix":
    # Small tensors are updated together, so a step starts threads where torch's would not.
    os.register_at_fork(before=private.end_openmp_threads, after_in_child=_in_child)
