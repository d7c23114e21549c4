"""Parameter groups, as torch.optim has them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

Group = dict[str, Any]


def params_in(groups: Iterable[Group]) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def options_of(group: Group) -> Group:
    """All but the parameters, which the cycles that tracing leaves behind would keep alive."""
    return {key: value for key, value in group.items() if key != "params"}


def is_zero(number: Any) -> bool:
    """Whether the host knows the number to be 0; it never reads a tensor to find out."""
    return not isinstance(number, Tensor) and number == 0


def is_array(number: Any) -> bool:
    """Whether it is one of NumPy's numbers or arrays, which can change in place."""
    return getattr(number, "size", None) == 1


def float_or_tensor(number: Any) -> float | Tensor | None:
    """Any kind of host number as a float. A tensor and None stay as they are."""
    if number is None or isinstance(number, Tensor):
        return number
    return float(number.item() if is_array(number) else number)
