"""Lets a forked child step: it inherits locks and thread pools, but none of their threads."""

import os
import threading
import weakref
from typing import Any

from compiled_optim._torch import private

# Whatever has a `lock`.
owners: weakref.WeakSet[Any] = weakref.WeakSet()


def _in_child() -> None:
    for owner in owners:
        owner.lock = threading.RLock()


if os.name == "posix":
    # Small tensors are updated together, so a step starts threads where torch's would not.
    os.register_at_fork(before=private.end_openmp_threads, after_in_child=_in_child)
