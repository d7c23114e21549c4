"""The list by which two calls' operations are compared, and the words for a difference."""

from typing import Any, NamedTuple

from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs import frames

# For each operation outside the optimizers: the operator, its numbers, and where its tensors lie.
Signature = list[tuple[Any, ...]]
_LONGEST_ARGUMENTS = 200


class Difference(NamedTuple):
    """The first entry in which two signatures differ. None stands for a signature's end."""

    found: tuple[Any, ...] | None
    expected: tuple[Any, ...] | None
    stack: list[frames.SourceLine]


def describe_difference(difference: Difference) -> str:
    found = _show_entry(difference.found)
    expected = _show_entry(difference.expected)
    if found == expected:
        what = f"it runs {found} on other memory than before"
    else:
        what = f"it runs {found} where it ran {expected} before"
    return f"{what}:\n{frames.show(difference.stack)}" if difference.stack else f"{what}.\n"


def _show_entry(entry: tuple[Any, ...] | None) -> str:
    if entry is None:
        return "nothing more"
    op, args, kwargs = entry
    shown = [_show_argument(value) for value in args]
    shown += [f"{name}={_show_argument(value)}" for name, value in kwargs]
    listed = ", ".join(shown)[:_LONGEST_ARGUMENTS]
    return f"{modes.facts_of(op).name}({listed})"


def _show_argument(described: Any) -> str:
    if type(described) is not tuple:
        return repr(described)
    if described and described[0] is Tensor:
        return f"tensor{list(described[1])}"
    return f"[{', '.join(map(_show_argument, described))}]"
