from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Literal, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import Range, Ranges, check_choice, check_pair, plain
from compiled_optim.engine.groups import Group
from compiled_optim.rules.soap import soap


class SOAP(BuiltIn):
    """SOAP (Vyas et al., arXiv:2409.11321), with the arguments and results of nikhilvyas/SOAP.

    It is Adam in the eigenbases Qᵢ of the factors Cᵢ, one for each dimension of a weight:

        h = rot(g)        m ← β₁·m + (1−β₁)·h        v ← β₂·v + (1−β₂)·h²
        p ← (p − lr·√(1−β₂ᵗ)/(1−β₁ᵗ)·rot⁻¹(m / (√v + eps)))·(1 − lr·weight_decay)
        Cᵢ ← β·Cᵢ + (1−β)·Gᵢ·Gᵢᵀ

    As in the original, a tensor's first step only finds its bases and moves nothing. Factors and
    bases are kept in float32, or in float64 for such weights.

    The state is `step`, `exp_avg`, `exp_avg_sq`, `GG_i` and `Q_i`; the authors' checkpoints do not
    load. With `state_bits=8` the moments of rotated tensors keep 16 bits. Results equal the
    authors' only where the factors have full rank, since a null space has no unique basis. The
    first step waits for the device once. With `process_group`, the ranks share the renewals.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The rates of m and v.
        shampoo_beta: The rate β of the factors. If it is negative, β₂ is taken.
        eps: Added to √v.
        weight_decay: Decoupled weight decay.
        precondition_frequency: The bases get a power iteration after every this many steps.
        max_precond_dim: A longer dimension has no factor, and is not rotated.
        merge_dims: First join neighbouring dimensions while they stay within `max_precond_dim`.
        precondition_1d: Give vectors a factor too.
        normalize_grads: Divide each tensor's update by its root mean square.
        data_format: "channels_last" makes `merge_dims` read a 4-D weight as NHWC.
        correct_bias: Whether to apply Adam's bias correction.
    """

    _ranges: ClassVar[Ranges] = {"shampoo_beta": Range(below=1)}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 3e-3,
        betas: tuple[Number, Number] = (0.95, 0.95),
        shampoo_beta: Number = -1,
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: Literal["channels_first", "channels_last"] = "channels_first",
        correct_bias: bool = True,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            shampoo_beta=shampoo_beta,
            eps=eps,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
            max_precond_dim=max_precond_dim,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
            normalize_grads=normalize_grads,
            data_format=data_format,
            correct_bias=correct_bias,
        )
        super().__init__(params, soap, defaults, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        check_choice("data_format", group["data_format"], ("channels_first", "channels_last"))
        for name, least in (("precondition_frequency", 1), ("max_precond_dim", 0)):
            if not isinstance(value := plain(group[name]), Integral) or int(value) < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
