from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..rules.lars import lars
from ..runtime import Compile, Group, Transform
from .keywords import Number, with_shared_keywords
from .sgd import SGD
from .validation import check_number
from .wrapper import Wrapper


class LARS(Wrapper):
    """Scales each tensor's gradient by a trust ratio (You et al., arXiv:1708.03888).

        a = trust_coef·‖p‖ / (‖g‖ + weight_decay·‖p‖ + eps)
        a ← min(a / lr, 1)        if clip, which is the LARC of NVIDIA apex
        g′ = a·(g + weight_decay·p)

    `optimizer` then steps on g′ with its own decay off. A group with `"lars": False` is passed
    through untouched. Around one of this package's optimizers, `compile=None` keeps its setting.
    """

    _SETTINGS = (*Wrapper._SETTINGS, "trust_coef", "clip", "eps")

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coef: Number = 0.02,
        clip: bool = True,
        eps: Number = 1e-8,
        *,
        compile: Compile = None,
    ) -> None:
        self.trust_coef, self.clip, self.eps = trust_coef, clip, eps
        super().__init__(optimizer, compile)

    def _transform(self) -> tuple[Transform, dict[str, Any]]:
        numbers = {"trust_coef": self.trust_coef, "eps": self.eps}
        for name, value in numbers.items():
            check_number(name, value)
        return Transform(lars, (("clip", bool(self.clip)),), tuple(numbers)), numbers

    def _foreign_groups(self) -> list[Group]:
        return [group for group in self.param_groups if group.get("lars", True)]

    @contextmanager
    def _while_foreign_steps(self) -> Iterator[None]:
        decays = [(g, g["weight_decay"]) for g in self._foreign_groups() if "weight_decay" in g]

        def restore() -> None:
            for group, decay in decays:
                group["weight_decay"] = decay

        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            yield
            restore()
        except BaseException:  # unlike `finally`, this also mends an interrupted `restore`
            restore()
            raise


@with_shared_keywords
class SGDLARS(LARS):
    """`LARS` around `SGD`, taking the keywords of both."""

    def __init__(
        self,
        params: ParamsT,
        *,
        trust_coef: Number = 0.02,
        clip: bool = True,
        eps: Number = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(SGD(params, **kwargs), trust_coef, clip, eps)
