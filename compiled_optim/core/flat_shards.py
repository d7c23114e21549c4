"""Steps under `FullyShardedDataParallel` and DeepSpeed, whose ranks see flat pieces of the tensors.

Elementwise rules need nothing. A rule that sums over a tensor is refused, as its pieces have
neither its shape nor its bounds. Under FSDP, clipping and skipping get one verdict from all ranks.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compiled_optim._torch import fsdp
from compiled_optim.compiler.operands import Role
from compiled_optim.engine.arrangement import program_for
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group, params_in
from compiled_optim.engine.inputs import StepInputs

# The wrapper of each flattened parameter, by its id.
Flatteners = Mapping[int, Any]


class OriginalParams(NamedTuple):
    """What an optimizer was given, by which it tells a flat buffer that takes their place."""

    has_parameters: bool = False
    vector_lengths: frozenset[int] = frozenset()

    def including(self, groups: Sequence[Group]) -> "OriginalParams":
        params = params_in(groups)
        has_parameters = self.has_parameters or any(isinstance(p, nn.Parameter) for p in params)
        lengths = {len(param) for param in params if not is_lazy(param) and param.ndim == 1}
        return OriginalParams(has_parameters, self.vector_lengths | lengths)

    def is_buffer(self, param: Tensor) -> bool:
        is_plain_vector = type(param) is Tensor and param.ndim == 1
        return is_plain_vector and self.has_parameters and len(param) not in self.vector_lengths


def check(engine: Engine, inputs: StepInputs, original: OriginalParams, cls: type) -> Flatteners:
    """Refuse a rule that flat pieces would falsify. Return what FSDP1 has flattened."""
    if flattened := flatteners(inputs.groups):
        _refuse_sums(engine, inputs, flattened, cls.__name__)
    else:
        _refuse_sums_of_buffers(engine, inputs, original, cls.__name__)
    return flattened


def flatteners(groups: Sequence[Group]) -> Flatteners:
    if not fsdp.may_be_in_use():
        return {}
    return fsdp.flatteners(params_in(groups))


def refuse_flattened(params: Iterable[Tensor], what: str) -> None:
    if fsdp.flatteners(list(params)):
        raise _refusal(what)


def _refuse_sums(engine: Engine, inputs: StepInputs, flattened: Flatteners, name: str) -> None:
    """Raise if a flattened parameter's update, or a norm of it, depends on its other elements."""
    covers = [transform.only for transform in inputs.transforms if transform.only is not None]
    for group in inputs.groups:
        params = (p for p in group["params"] if id(p) in flattened and p.requires_grad)
        # One parameter stands for all that the same transforms cover.
        for param in {tuple(id(p) in ids for ids in covers): p for p in params}.values():
            if _takes_sums(engine, inputs, group, param):
                raise _refusal(_with_options(name, group))


def _refuse_sums_of_buffers(
    engine: Engine, inputs: StepInputs, original: OriginalParams, name: str
) -> None:
    """The same where a framework has put one flat buffer in place of a group's tensors."""
    for group in inputs.groups:
        if len(params := group["params"]) == 1 and original.is_buffer(params[0]):
            transforms = tuple(transform._replace(only=None) for transform in inputs.transforms)
            if _takes_sums(engine, inputs._replace(transforms=transforms), group, params[0]):
                raise ValueError(
                    f"{_with_options(name, group)}, as set up here, needs whole tensors, but its "
                    "parameters have been replaced by a flat buffer, as DeepSpeed's ZeRO, fp16 and "
                    "bf16 modes do: shard with fully_shard (FSDP2), or use an optimizer that "
                    "treats each element apart, such as AdamW, and leave clipping to DeepSpeed"
                )


def _with_options(name: str, group: Group) -> str:
    options = [f"{key}=True" for key in ("track_norms", "caution") if group.get(key)]
    return " with ".join([name, *options])


def _takes_sums(engine: Engine, inputs: StepInputs, group: Group, param: Tensor) -> bool:
    transforms = tuple(
        t._replace(only=None) for t in inputs.transforms if t.only is None or id(param) in t.only
    )
    inputs = inputs._replace(transforms=transforms)
    # The scales of narrow state, and the noise of rounding, are right for any piece.
    group = {**group, "state_bits": None, "precision": "native"}
    # The piece may be of a matrix, for which a rule may do more than for a vector.
    for like in (param.detach().new_empty(2, 2), param):
        program = program_for(engine.algorithm, inputs, group, like, nonzero=True)
        if program.exchanges or any(map(program.refs, (Role.SUM, Role.SIZE, Role.MATRIX))):
            return True
    return False


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"{what}, as set up here, needs whole tensors, but FullyShardedDataParallel (FSDP1) shows "
        "each rank flat pieces of them: shard with fully_shard (FSDP2; in Accelerate, "
        "fsdp_version=2)"
    )


def judge_gradients(
    params: Sequence[Tensor], flattened: Flatteners, found_inf: float | Tensor, scan: bool
) -> tuple[Tensor, Tensor]:
    """The norm of all ranks' gradients, and whether any rank has `found_inf`.

    With `scan`, an inf or NaN among the gradients counts as that too.
    """
    device = next(iter(flattened.values())).compute_device
    # Every rank lists the same groups in the same order, whichever gradients it has.
    by_group: dict[Any, list[Tensor]] = {None: []}
    for param in params:
        group = fsdp.shard_group(flattened[id(param)]) if id(param) in flattened else None
        grads = by_group.setdefault(group, [])
        if param.grad is not None and param.grad.numel():
            grads.append(param.grad.coalesce().values() if param.grad.is_sparse else param.grad)
    total = torch.zeros(2, dtype=torch.float64, device=device)
    for group, grads in by_group.items():
        part = torch.zeros_like(total)
        part[0] = _norms(grads, 2, device).square().sum()
        part[1] += found_inf
        if scan:
            # Apart from the norm, which large finite gradients can overflow.
            part[1] += (~_norms(grads, torch.inf, device).isfinite()).sum()
        if group is not None:
            dist.all_reduce(part, group=group)
        total += part
    return total[0].sqrt(), total[1]


def _norms(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, torch.promote_types(tensor.dtype, torch.float32)].append(tensor)
    parts = [torch.stack([*fsdp.norms(each, order, dtype)]) for (_, dtype), each in alike.items()]
    empty = torch.zeros(0, dtype=torch.float64, device=device)
    return torch.cat([empty, *(part.to(empty) for part in parts)])
