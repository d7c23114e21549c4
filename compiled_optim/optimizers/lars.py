from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from compiled_optim.compiler.program import GradientTransform
from compiled_optim.core.keywords import Number, with_shared_keywords
from compiled_optim.core.validation import check_number
from compiled_optim.core.wrapper import Wrapper
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.groups import Group
from compiled_optim.rules.lars import lars

from .sgd import SGD


class LARS(Wrapper):
    """Scales each gradient by a trust ratio (You et al., arXiv:1708.03888), as in JJGO/pylot.

        a = trust_coef·‖p‖ / (‖g‖ + weight_decay·‖p‖ + eps)
        a ← min(a / lr, 1)                if clip
        g′ = a·(g + weight_decay·p),      or just g if either norm is 0

    The wrapped optimizer steps on g′ with its own decay off. A group with `"lars": False` is left
    to it untouched.

    LARS and `AGC` are wrappers. They share the wrapped optimizer's groups, state and checkpoint, so
    a scheduler may go on either, and they pass on `train()` and `eval()`. They nest, and the
    outermost acts first. Around one of this package's optimizers they join its kernels and write no
    gradient; its `max_grad_norm` and `skip_nonfinite` see the raw one. Around any other they
    rewrite `p.grad`, which must be dense.

    Quirk: a wrapped AdamW gets L2 decay, not decoupled decay. Departures: a closure runs before the
    scaling; pickle and deepcopy work; an exception leaves `weight_decay` intact; `clip` gives a = 1
    at an lr of 0.

    Args:
        optimizer: Any optimizer.
        trust_coef: The size of g′ relative to the weight.
        clip: Limit a as above, which is the LARC of NVIDIA apex.
        eps: Added to the denominator of a.
        compile: As for every optimizer. Around one of this package's, None keeps its setting and
            any other value replaces it.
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
        self.trust_coef = trust_coef
        self.clip = clip
        self.eps = eps
        super().__init__(optimizer, compile)

    def _transform(self) -> tuple[GradientTransform, dict[str, Any]]:
        numbers = {"trust_coef": self.trust_coef, "eps": self.eps}
        for name, value in numbers.items():
            check_number(name, value)
        return GradientTransform(lars, (("clip", bool(self.clip)),), tuple(numbers)), numbers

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
    """`LARS` around `SGD` (You et al., arXiv:1708.03888), in one constructor.

    Args:
        params: Parameters, named parameters or groups.
        trust_coef: The size of g′ relative to the weight.
        clip: Limit the ratio as the LARC of NVIDIA apex does.
        eps: Added to the denominator of a.
        **kwargs: Those of `SGD`, such as `lr` and `momentum`, and the shared keywords.
    """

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
