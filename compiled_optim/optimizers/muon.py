from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.flat_shards import refuse_flattened
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import (
    ANY,
    FRACTION,
    POSITIVE,
    Ranges,
    check_choice,
    check_options,
    plain,
)
from compiled_optim.engine.groups import Group
from compiled_optim.engine.storage.slot import parameter_name
from compiled_optim.rules.matrix_view import VIEWS, MatrixView
from compiled_optim.rules.muon import SCALINGS, muon, normuon
from compiled_optim.rules.newton_schulz import NS_COEFFICIENTS, NS_EPS, NS_STEPS, TABLES

_ADAMW = {"betas": (0.9, 0.95), "decoupled_weight_decay": True}
_TORCHS_KEYS = (
    "lr",
    "weight_decay",
    "momentum",
    "nesterov",
    "ns_coefficients",
    "eps",
    "ns_steps",
    "adjust_lr_fn",
)
_OTHER_KEYS = ("ns_dtype", "ns_norm_factor", "maximize", "caution", "cautious_decay")

Coefficients = Sequence[float] | Sequence[Sequence[float]] | str


class MuonFamily(BuiltIn):
    """The groups and checks that Muon and its variants share."""

    def rule_name(self, group: Group) -> str:
        """What steps this group: "AdamW" if it has `use_muon=False`."""
        return super().rule_name(group) if group.get("use_muon", True) else "AdamW"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.update(_ADAMW | param_group)
        super().add_param_group(param_group)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        if not group.get("use_muon", True):
            check_options(group, _ADAMW, read)
        elif any(isinstance(group.get(name), Tensor) for name in ("eps", "ns_norm_factor")):
            raise TypeError("eps and ns_norm_factor must be floats in a Muon group, not tensors")
        _check_coefficients(group["ns_coefficients"])
        _check_blocks(group)
        if group.get("ns_norm_factor") is not None:
            POSITIVE.check("ns_norm_factor", group["ns_norm_factor"])
        check_choice("adjust_lr_fn", group["adjust_lr_fn"], SCALINGS)
        check_choice("matrix_view", group.get("matrix_view"), VIEWS)
        dtypes = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
        check_choice("ns_dtype", group.get("ns_dtype"), dtypes)
        if not isinstance(steps := plain(group["ns_steps"]), Integral) or not 0 <= int(steps) < 100:
            raise ValueError(f"ns_steps must be an integer from 0 to 99, not {steps!r}")

    def _check_contents(self, index: int, group: Group) -> None:
        super()._check_contents(index, group)
        # Such weights all look like vectors, and so get sorted into the groups of AdamW.
        refuse_flattened(group["params"], type(self).__name__)
        if not group.get("use_muon", True):
            return
        for place, param in enumerate(group["params"]):
            name = parameter_name(group, index, place)
            if param.ndim < 2:
                raise ValueError(
                    f"Muon needs matrices, but {name} has shape "
                    f"{tuple(param.shape)}: move it to a group with use_muon=False, or let "
                    'compiled_optim.create("muon", model) make the groups'
                )
            view = MatrixView.of(group.get, param.ndim)
            (rows, _), blocks = view.sides(param.shape), view.blocks
            if isinstance(blocks, tuple) and sum(blocks) != rows:
                raise ValueError(f"split_sizes add up to {sum(blocks)}, but {name} has {rows} rows")
            if isinstance(blocks, int) and rows % blocks:
                raise ValueError(f"num_heads={blocks} does not divide the {rows} rows of {name}")


class Muon(MuonFamily, torch.optim.Muon):
    """torch.optim.Muon (Jordan et al., kellerjordan.github.io/posts/muon).

    It steps along the momentum, with its singular values brought near 1:

        m ← momentum·m + (1−momentum)·g        u = m, or with `nesterov` one such step further
        X = u / max(‖u‖, eps)
        X ← a·X + (b·A + c·A²)·X  with A = X·Xᵀ, ns_steps times
        p ← p·(1 − lr·weight_decay) − lr·√max(1, rows/columns)·X

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        weight_decay: Decoupled weight decay.
        momentum: The rate of the average m.
        nesterov: Whether to look one step ahead.
        ns_coefficients: The iteration's (a, b, c), a list with such a row for each iteration, whose
            last repeats, or "polar_express" (Amsel et al., arXiv:2505.16932).
        eps: The least norm that a matrix is divided by.
        ns_steps: How many iterations to take.
        adjust_lr_fn: The shape factor: "original" as above, "match_rms_adamw" for
            0.2·√max(rows, columns) (Liu et al., arXiv:2502.16982), or "spectral_unclamped" for
            √(rows/columns) (Bernstein, "Deriving Muon").
        ns_dtype: The iteration's. By default bfloat16, but float32 where a device lacks that.
        ns_norm_factor: The iteration starts from u / (factor·‖u‖). By default 1, and 1.02 for
            "polar_express".
        maximize: Climb the objective.
        caution: Step only where the update agrees with the gradient (arXiv:2411.16085).
        cautious_decay: Decay only where the update also shrinks the weight (arXiv:2510.12402).

    A 3-D weight is a stack of matrices, and one of a higher rank is `(out, everything else)`.
    A vector is refused. `eps` and the `ns_*` options are flags, so they cannot be tensors. A group
    may also have these keys:

    - `use_muon`: With False it is stepped by AdamW, as in KellerJordan/Muon. It has its own `lr`,
      `eps` and `weight_decay`, or else the constructor's, and `betas`, by default (0.9, 0.95).
    - `split_sizes`: The sizes of blocks of rows, such as Q, K and V, that are separate matrices.
    - `num_heads`: The number of such blocks, if they are equal.
    - `matrix_view`: "filters" reads 3-D weights as a Conv1d's. "transposed" says that matrices are
      stored (in, out), as GPT-2's are, and "transposed_stacks" says it of 3-D weights alone.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = NS_COEFFICIENTS,
        eps: float = NS_EPS,
        ns_steps: int = NS_STEPS,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        ns_norm_factor: float | None = None,
        maximize: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = _defaults(
            (lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn),
            (ns_dtype, ns_norm_factor, maximize, caution, cautious_decay),
        )
        super().__init__(params, muon, defaults, **extras)


class NorMuon(MuonFamily):
    """NorMuon (Li et al., arXiv:2510.05491): Muon with an equal step for each neuron.

    With O the orthogonalized momentum, whose rows are the neurons, it steps along u:

        v ← beta2·v + (1−beta2)·(each row's mean of O²)      N = O / (√v + 1e-10)
        u = N·‖O‖/‖N‖

    Both norms cover a whole matrix, or a block of its rows, however the weight is sharded. The
    groups' keys and the AdamW groups are those of `Muon`.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        weight_decay: Decoupled weight decay.
        momentum: The rate of the gradient's average.
        nesterov: Whether to look one step ahead.
        ns_coefficients: The iteration's (a, b, c), a list of such rows, or "polar_express".
        eps: The least norm that a matrix is divided by.
        ns_steps: How many iterations to take.
        adjust_lr_fn: The shape factor, as for `Muon`.
        beta2: The rate of the average v.
        ns_dtype: The iteration's. By default bfloat16, but float32 where a device lacks that.
        ns_norm_factor: The factor on the norm that a matrix is divided by, as for `Muon`.
        maximize: Climb the objective.
        caution: Step only where the update agrees with the gradient.
        cautious_decay: Decay only where the update also shrinks the weight.
    """

    _ranges: ClassVar[Ranges] = {"beta2": FRACTION}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = NS_COEFFICIENTS,
        eps: float = NS_EPS,
        ns_steps: int = NS_STEPS,
        adjust_lr_fn: str | None = None,
        *,
        beta2: Number = 0.95,
        ns_dtype: torch.dtype | None = None,
        ns_norm_factor: float | None = None,
        maximize: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = _defaults(
            (lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn),
            (ns_dtype, ns_norm_factor, maximize, caution, cautious_decay),
        )
        super().__init__(params, normuon, defaults | {"beta2": beta2}, **extras)


def _defaults(usual: Sequence[Any], others: Sequence[Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint demands every key of a group, so `others` exist only if set."""
    pairs = zip(_OTHER_KEYS, others, strict=True)
    given = {name: value for name, value in pairs if value is not None and value is not False}
    return dict(zip(_TORCHS_KEYS, usual, strict=True)) | given


def _check_coefficients(value: Any) -> None:
    if isinstance(value, str):
        return check_choice("ns_coefficients, as a name,", value, TABLES)
    value = plain(value)
    is_table = isinstance(value, Sequence) and any(isinstance(row, Sequence) for row in value)
    for row in value if is_table else [value]:
        if not isinstance(row, Sequence) or len(row) != 3:
            raise ValueError(f"ns_coefficients must be 3 numbers, or rows of 3, not {value!r}")
        for index, number in enumerate(row):
            if isinstance(number, Tensor):
                raise TypeError("ns_coefficients must be floats, not tensors")
            ANY.check(f"ns_coefficients[{index}]", number)


def _check_blocks(group: Group) -> None:
    sizes, heads = plain(group.get("split_sizes")), plain(group.get("num_heads"))
    if sizes is not None and heads is not None:
        raise ValueError("a group takes split_sizes or num_heads, not both")
    if heads is not None and not _is_count(heads):
        raise ValueError(f"num_heads must be a positive integer, not {heads!r}")
    if sizes is not None and not (isinstance(sizes, Sequence) and all(map(_is_count, sizes))):
        raise ValueError(f"split_sizes must be a list of positive integers, not {sizes!r}")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0
