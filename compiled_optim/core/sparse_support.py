"""What an optimizer can do with a sparse gradient."""

from collections.abc import Callable

from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import SparseSupport

# Ends the message that refuses one.
ADVICE = "; SGD, Adagrad, SparseAdam and the sparse=True groups of SparseLamb take torch.sparse_coo"


def of_group(of_rule: Callable[[Group], SparseSupport], group: Group) -> SparseSupport:
    """An average, a norm or another rule also concerns the rows that a gradient does not list."""
    support = of_rule(group)
    needs_all = group.get("ema_decay") is not None or group.get("track_norms") or "rule" in group
    return "dense" if support == "rows" and needs_all else support
