"""Builds an optimizer for a model, with the groups that it usually gets."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from compiled_optim.checkpoints.regrouping import MATRIX_KEYS
from compiled_optim.compiler.program import AnyRule
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.keywords import Extras
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.groups import Group
from compiled_optim.optimizers.muon import MuonFamily

from .grouping import muon_groups, usual_groups
from .lookup import check_keywords, find_class, keywords_of
from .parameters import Selection, select_params


def create(
    name: str | type[BaseOptimizer] | AnyRule,
    model: nn.Module,
    *,
    overrides: Mapping[Selection, str | Mapping[str, Any]] | None = None,
    **options: Any,
) -> BaseOptimizer:
    """Build an optimizer over the trainable parameters of `model`.

    Scalars and vectors, including those of a shape like `(1, 1, n)`, form a group without weight
    decay. SparseLamb gets the embeddings in a `sparse=True` group. Muon and NorMuon get the
    matrices of hidden layers, and leave to AdamW the embeddings, heads, routers, gains and
    whatever is in doubt.

    Parameters keep their names. The main group comes first and the vectors' group last, followed
    by any groups that `overrides` makes.

    Args:
        name: An optimizer's name, its class, or a rule. In a name, case, `-` and `_` are ignored.
        model: The module whose parameters it steps.
        overrides: Group options for some tensors, as `{"*.qkv.weight": {"num_heads": 3}}`. A key
            is a parameter, a module, or the name of either with `*` for anything. Later entries
            win, and None removes an option. For Muon a value may also be "muon" or "adamw".
        **options: The constructor's arguments, or the numbers and options that a rule reads.
            Muon and NorMuon also take these two:
        head: The output layers, given as keys of `overrides` are, in place of the guess.
        adamw: The `lr`, `betas`, `eps` and `weight_decay` of the AdamW groups. Their lr is 3e-4
            unless Muon's is lower, or is made to suit AdamW by "match_rms_adamw".

    Example:
        >>> import torch
        >>> import compiled_optim
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = compiled_optim.create("adamw", model, weight_decay=0.1, compile=False)
        >>> for group in optimizer.param_groups:
        ...     print(group["param_names"], group["weight_decay"])
        ['weight'] 0.1
        ['bias'] 0.0
    """
    cls = find_class(name)
    if not isinstance(model, nn.Module):
        raise TypeError(f"create takes a torch.nn.Module, not {type(model).__name__}")
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError(f"{type(model).__name__} has no parameter that requires a gradient")
    by_param = _overrides_by_param(model, overrides or {}, cls)

    optimizer: BaseOptimizer
    if cls is RuleOptimizer:
        extras = {key: options.pop(key) for key in options.keys() & Extras.__annotations__}
        groups = usual_groups(cls, model, options, set(options), by_param)
        optimizer = cls(groups, name, options, **extras)  # type: ignore[arg-type]
    elif issubclass(cls, MuonFamily):
        head = options.pop("head", None)
        adamw = options.pop("adamw", {})
        check_keywords(cls, options)
        groups = muon_groups(model, options, head, adamw, by_param)
        optimizer = cls(groups, **options)
    else:
        check_keywords(cls, options)
        groups = usual_groups(cls, model, options, keywords_of(cls), by_param)
        optimizer = cls(groups, **options)  # type: ignore[call-arg]
    if isinstance(optimizer, RuleOptimizer):
        # A checkpoint does not hold a group's own rule, so such groups cannot be rearranged.
        optimizer._follows_saved_groups = not any("rule" in g for g in optimizer.param_groups)
    optimizer._name_model(model)
    return optimizer


def _overrides_by_param(
    model: nn.Module, overrides: Mapping[Selection, Any], cls: type
) -> dict[Tensor, Group]:
    """For each trainable parameter, the options that `overrides` gives it."""
    by_param: dict[Tensor, Group] = {
        param: {} for param in model.parameters() if param.requires_grad
    }
    for selection, override in overrides.items():
        options = _checked_override(override, cls)
        for param in select_params(model, selection) & by_param.keys():
            by_param[param] |= options
    return by_param


def _checked_override(override: Any, cls: type) -> dict[str, Any]:
    """One value of `overrides`, as group options."""
    is_muon = issubclass(cls, MuonFamily)
    if is_muon and override in ("muon", "adamw"):
        return {"use_muon": override == "muon"}
    if not isinstance(override, Mapping):
        alternatives = ', "muon" or "adamw"' if is_muon else ""
        raise ValueError(f"an override is a dict of group options{alternatives}, not {override!r}")
    known = (keywords_of(cls) - {"flatten"}) | {"lars", "rule"}
    if is_muon:
        known |= {"use_muon", "betas", *MATRIX_KEYS}
    unknown = override.keys() - known
    if unknown and cls is not RuleOptimizer:  # a user's rule may read any option
        raise TypeError(f"a group of {cls.__name__} has no option {min(unknown)!r}")
    return dict(override)
