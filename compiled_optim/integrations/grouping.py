"""Sorts a model's parameters into the groups that `create` gives to an optimizer."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from torch import Tensor, nn

from compiled_optim._torch import fsdp
from compiled_optim.checkpoints.regrouping import MATRIX_KEYS
from compiled_optim.engine.groups import Group
from compiled_optim.optimizers import SparseLamb

from .layers import embedding_tables, hidden_matrices, matrix_views, offsets, vectors
from .parameters import Selection, select_params

_ADAMW_LR = 3e-4
_ADAMW_OPTIONS = ("lr", "betas", "eps", "weight_decay")


class UsualGroup(IntEnum):
    """The groups that need no overrides, in their order."""

    MAIN = 0
    # The embeddings of SparseLamb, or the matrices that Muon leaves to AdamW.
    SPECIAL = 1
    VECTORS = 2


# Gives a parameter's usual group, and the options of that group.
ChooseGroup = Callable[[Tensor], tuple[UsualGroup, dict[str, Any]]]


def usual_groups(
    cls: type,
    model: nn.Module,
    options: Mapping[str, Any],
    keywords: set[str],
    overrides: Mapping[Tensor, Group],
) -> list[Group]:
    """The groups of any optimizer but Muon's family. `keywords` are the options that it has."""
    no_decay = dict.fromkeys({"weight_decay", "decay"} & keywords, 0.0)
    sparse_tables = set()
    if issubclass(cls, SparseLamb) and "sparse" not in options:
        sparse_tables = embedding_tables(model)

    # FullyShardedDataParallel shows every weight as a vector.
    shapes = fsdp.whole_shapes([param for param in model.parameters() if param.requires_grad])
    defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    if None in shapes.values() and any(options.get(key, defaults.get(key)) for key in no_decay):
        raise ValueError(
            "create keeps weight decay from vectors, but FullyShardedDataParallel (FSDP1) has "
            "joined them to the matrices: give it use_orig_params=True"
        )
    vector_params = vectors(model, shapes)

    def choose(param: Tensor) -> tuple[UsualGroup, dict[str, Any]]:
        if param in vector_params and no_decay:
            return UsualGroup.VECTORS, no_decay
        if param in sparse_tables:
            return UsualGroup.SPECIAL, {"sparse": True}
        return UsualGroup.MAIN, {}

    return _make_groups(model, choose, overrides)


def muon_groups(
    model: nn.Module,
    options: Mapping[str, Any],
    head: Selection,
    adamw: Mapping[str, Any],
    overrides: Mapping[Tensor, Group],
) -> list[Group]:
    """The groups of Muon's family: hidden matrices for Muon, and all else for AdamW."""
    adamw_group = _adamw_options(adamw, options) | {"use_muon": False}
    hidden = hidden_matrices(model, None if head is None else select_params(model, head))
    offset_params = offsets(model)
    views = matrix_views(model)
    on_muon = {param for param, own in overrides.items() if own.get("use_muon", param in hidden)}
    # An override that splits a layer's weight into heads also selects that layer's bias.
    for param in overrides.keys() - on_muon:
        for key in MATRIX_KEYS:
            overrides[param].pop(key, None)
    if not on_muon:
        warnings.warn(
            f"no trainable tensor of {type(model).__name__} is surely a hidden layer's matrix, so "
            'AdamW steps them all: name some with overrides={name: "muon"}, or give head=',
            stacklevel=3,
        )

    def choose(param: Tensor) -> tuple[UsualGroup, dict[str, Any]]:
        if param in on_muon:
            return UsualGroup.MAIN, {"use_muon": True, "matrix_view": views.get(param)}
        if param in offset_params:
            return UsualGroup.VECTORS, adamw_group | {"weight_decay": 0.0}
        return UsualGroup.SPECIAL, adamw_group

    return _merge_matrix_groups(_make_groups(model, choose, overrides))


def _adamw_options(given: Mapping[str, Any], muon_options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := given.keys() - set(_ADAMW_OPTIONS):
        choices = ", ".join(_ADAMW_OPTIONS)
        raise TypeError(f"adamw has no option {min(unknown)!r}; it takes {choices}")
    if muon_options.get("adjust_lr_fn") == "match_rms_adamw":  # Muon's lr then suits AdamW too
        return dict(given)
    lr = muon_options.get("lr", _ADAMW_LR)
    capped = lr.detach().clamp(max=_ADAMW_LR) if isinstance(lr, Tensor) else min(lr, _ADAMW_LR)
    return {"lr": capped, **given}


def _make_groups(
    model: nn.Module, choose: ChooseGroup, overrides: Mapping[Tensor, Group]
) -> list[Group]:
    """The usual groups in their order, and after them those that overrides make."""
    groups: dict[tuple[bool, UsualGroup, str], Group] = {}
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        usual_group, usual_options = choose(param)
        merged = usual_options | overrides[param]
        options = {key: value for key, value in merged.items() if value is not None}
        is_overridden = bool(overrides[param].keys() - {"use_muon"})
        key = (is_overridden, usual_group, _fingerprint(options))
        group = groups.setdefault(key, {**options, "params": []})
        group["params"].append((name, param))
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def _fingerprint(options: Mapping[str, Any]) -> str:
    """Equal for equal options. A tensor equals only itself, since it may be edited in place."""
    items = [
        (key, str(id(value)) if isinstance(value, Tensor) else repr(value))
        for key, value in options.items()
    ]
    return repr(sorted(items))


def _merge_matrix_groups(groups: list[Group]) -> list[Group]:
    """Move the plain matrices into a group whose "matrix_view" concerns only 3-D weights.

    Most models then have three groups, as the schedulers in saved runs expect.
    """
    plain = [
        group for group in groups if group.keys() == {"params", "use_muon"} and group["use_muon"]
    ]
    targets = [
        group
        for group in groups
        if group.keys() == {"params", "use_muon", "matrix_view"}
        and group["matrix_view"] != "transposed"
    ]
    if not (plain and targets) or any(param.dim() == 3 for _, param in plain[0]["params"]):
        return groups
    targets[0]["params"] += plain[0]["params"]
    return [group for group in groups if group is not plain[0]]
