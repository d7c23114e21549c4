"""Builds an optimizer for a model, with the groups that it usually gets."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from compiled_optim import optimizers
from compiled_optim._torch import fsdp
from compiled_optim.checkpoints.regrouping import MATRIX_KEYS
from compiled_optim.compiler.program import AnyRule
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.keywords import Extras
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.storage.hypers import Group
from compiled_optim.optimizers.muon import MuonFamily

from . import layers

# A parameter, a module, a name of either in which * stands for anything, or several of these.
Selection = Any
# A parameter's group: its place among the usual three, and its options.
_Choice = tuple[int, dict[str, Any]]
_MAIN, _SPECIAL, _VECTORS = range(3)

# These need another optimizer or a rule.
_INCOMPLETE = ("AGC", "LARS", "RuleOptimizer")
_ADAMW_LR = 3e-4


def create(
    name: str | type[BaseOptimizer] | AnyRule,
    model: nn.Module,
    *,
    overrides: Mapping[Selection, str | Mapping[str, Any]] | None = None,
    **options: Any,
) -> BaseOptimizer:
    """Build an optimizer over the trainable parameters of `model`.

    Scalars and vectors, also those of a shape like `(1, 1, n)`, form a group without weight decay.
    SparseLamb gets the embeddings in a `sparse=True` group. Muon and NorMuon get the matrices of
    hidden layers, read as their modules store them, and leave to AdamW the embeddings, heads,
    routers, gains and whatever is in doubt.
    Parameters keep their names. The main group comes first and the vectors' last, and after that
    those that `overrides` make.

    Args:
        name: An optimizer's name, in which case, - and _ do not count; its class; or a rule.
        model: The module whose parameters it steps.
        overrides: Group options for some tensors, as `{"*.qkv.weight": {"num_heads": 3}}`. A key
            is a parameter, a module, or the name of either with `*` for anything. Later entries
            win, and None removes an option. For Muon a value may also be "muon" or "adamw".
        **options: The constructor's arguments, or the numbers and options that a rule reads.
            Muon and NorMuon also take these two:
        head: The output layers, given as keys of `overrides` are, in place of the guess.
        adamw: The `lr`, `betas`, `eps` and `weight_decay` of the AdamW groups. Their lr is 3e-4
            unless Muon's is lower, or is made to suit AdamW by "match_rms_adamw".
    """
    cls = _find(name)
    if not isinstance(model, nn.Module):
        raise TypeError(f"create takes a torch.nn.Module, not {type(model).__name__}")
    params: dict[Tensor, str] = {p: key for key, p in model.named_parameters() if p.requires_grad}
    if not params:
        raise ValueError(f"{type(model).__name__} has no parameter that requires a gradient")
    own: dict[Tensor, dict[str, Any]] = {param: {} for param in params}
    for selection, given in (overrides or {}).items():
        given = _override(given, cls)
        for param in _select(model, selection) & own.keys():
            own[param] |= given

    optimizer: BaseOptimizer
    if cls is RuleOptimizer:
        extras = {key: options.pop(key) for key in options.keys() & Extras.__annotations__}
        groups = _groups(params, _usual_choices(cls, model, options, {*options}), own)
        optimizer = cls(groups, name, options, **extras)  # type: ignore[arg-type]
    elif issubclass(cls, MuonFamily):
        head, adamw = options.pop("head", None), options.pop("adamw", {})
        _check_keywords(cls, options)
        choose = _muon_choices(model, head, _adamw_options(adamw, options), own)
        optimizer = cls(_share_views(_groups(params, choose, own)), **options)
    else:
        _check_keywords(cls, options)
        groups = _groups(params, _usual_choices(cls, model, options, _keywords(cls)), own)
        optimizer = cls(groups, **options)  # type: ignore[call-arg]
    if isinstance(optimizer, RuleOptimizer):
        # No checkpoint holds a group's own rule, which so could not follow its tensors.
        optimizer._follows_saved_groups = not any("rule" in g for g in optimizer.param_groups)
    optimizer._name_model(model)
    return optimizer


def _find(name: Any) -> type[BaseOptimizer]:
    if isinstance(name, type):
        if not issubclass(name, BaseOptimizer) or name.__name__ in _INCOMPLETE:
            raise TypeError(
                f"create cannot build {name.__module__}.{name.__name__}: give it a class of "
                "compiled_optim that needs only parameters, its name, or a rule"
            )
        return name
    if callable(name):
        return RuleOptimizer
    classes = {
        key.lower(): cls
        for key in optimizers.__all__
        if isinstance(cls := getattr(optimizers, key), type)
        and issubclass(cls, BaseOptimizer)
        and key not in _INCOMPLETE
    }
    if (cls := classes.get(re.sub("[-_]", "", str(name).lower()))) is None:
        raise ValueError(
            f"there is no optimizer {name!r}; choose from {', '.join(sorted(classes))}"
        )
    return cls


def _keywords(cls: type) -> set[str]:
    """A constructor's own, and where a user's subclass passes keywords on, those of its bases."""
    named, passes_on = {*Extras.__annotations__}, True
    for base in cls.__mro__:
        if passes_on and "__init__" in vars(base):
            arguments = [*inspect.signature(vars(base)["__init__"]).parameters.values()]
            named |= {a.name for a in arguments[2:] if a.kind is not a.VAR_KEYWORD}
            passes_on = any(a.kind is a.VAR_KEYWORD for a in arguments)
            passes_on &= not base.__module__.startswith("compiled_optim.")
    return named | _keywords(optimizers.SGD) if issubclass(cls, optimizers.SGDLARS) else named


def _check_keywords(cls: type, options: Mapping[str, Any]) -> None:
    accepted = _keywords(cls)
    for key in sorted(options.keys() - accepted):
        raise TypeError(
            f"{cls.__name__} has no option {key!r}; it takes {', '.join(sorted(accepted))}"
        )


def _select(model: nn.Module, selection: Selection) -> set[Tensor]:
    if isinstance(selection, list | tuple | set):
        return {param for each in selection for param in _select(model, each)}
    if isinstance(selection, str):
        named = model.named_parameters(remove_duplicate=False)
        patterns = (selection, f"{selection}.*")
        found: set[Tensor] = {
            p for key, p in named if any(fnmatchcase(key, each) for each in patterns)
        }
    elif isinstance(selection, nn.Module | Tensor):
        found = {selection} if isinstance(selection, Tensor) else {*selection.parameters()}
        found, selection = found & {*model.parameters()}, type(selection)
    else:
        raise TypeError(f"tensors are chosen by parameter, module or name, not by {selection!r}")
    if not found:
        raise ValueError(f"{type(model).__name__} has no parameter that matches {selection!r}")
    return found


def _override(given: Any, cls: type) -> dict[str, Any]:
    is_muon = issubclass(cls, MuonFamily)
    if is_muon and given in ("muon", "adamw"):
        return {"use_muon": given == "muon"}
    if not isinstance(given, Mapping):
        names = ', "muon" or "adamw"' * is_muon
        raise ValueError(f"an override is a dict of group options{names}, not {given!r}")
    known = _keywords(cls) - {"flatten"} | {"lars", "rule"}
    known |= {"use_muon", "betas", *MATRIX_KEYS} if is_muon else set()
    for key in () if cls is RuleOptimizer else sorted(given.keys() - known):
        raise TypeError(f"a group of {cls.__name__} has no option {key!r}")
    return dict(given)


def _usual_choices(
    cls: type, model: nn.Module, options: Mapping[str, Any], known: set[str]
) -> Callable[[Tensor], _Choice]:
    no_decay = dict.fromkeys({"weight_decay", "decay"} & known, 0.0)
    is_sparse = issubclass(cls, optimizers.SparseLamb)
    tables = layers.tables(model) if is_sparse and "sparse" not in options else set()

    # FullyShardedDataParallel shows every weight as a vector.
    shapes = fsdp.whole_shapes([p for p in model.parameters() if p.requires_grad])
    usual = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    if None in shapes.values() and any(options.get(key, usual.get(key)) for key in no_decay):
        raise ValueError(
            "create keeps weight decay from vectors, but FullyShardedDataParallel (FSDP1) has "
            "joined them to the matrices: give it use_orig_params=True"
        )

    vectors = layers.vectors(model, shapes)

    def choose(param: Tensor) -> _Choice:
        if param in vectors and no_decay:
            return _VECTORS, no_decay
        return (_SPECIAL, {"sparse": True}) if param in tables else (_MAIN, {})

    return choose


def _adamw_options(given: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    names = ("lr", "betas", "eps", "weight_decay")
    for key in sorted(given.keys() - {*names}):
        raise TypeError(f"adamw has no option {key!r}; it takes {', '.join(names)}")
    if options.get("adjust_lr_fn") == "match_rms_adamw":
        return dict(given)
    lr = options.get("lr", _ADAMW_LR)
    own = lr.detach().clamp(max=_ADAMW_LR) if isinstance(lr, Tensor) else min(lr, _ADAMW_LR)
    return {"lr": own, **given}


def _muon_choices(
    model: nn.Module, head: Selection, adamw: Group, own: Mapping[Tensor, Group]
) -> Callable[[Tensor], _Choice]:
    hidden = layers.hidden_matrices(model, None if head is None else _select(model, head))
    offsets, views = layers.offsets(model), layers.stored_views(model)
    on_muon = {param for param in own if own[param].get("use_muon", param in hidden)}
    for param in own.keys() - on_muon:  # as the bias of a layer whose weight is split
        for key in MATRIX_KEYS:
            own[param].pop(key, None)
    if not on_muon:
        warnings.warn(
            f"no trainable tensor of {type(model).__name__} is surely a hidden layer's matrix, so "
            'AdamW steps them all: name some with overrides={name: "muon"}, or give head=',
            stacklevel=3,
        )

    def choose(param: Tensor) -> _Choice:
        if param in on_muon:
            return _MAIN, {"use_muon": True, "matrix_view": views.get(param)}
        if param in offsets:
            return _VECTORS, adamw | {"use_muon": False, "weight_decay": 0.0}
        return _SPECIAL, adamw | {"use_muon": False}

    return choose


def _groups(
    names: Mapping[Tensor, str], choose: Callable[[Tensor], _Choice], own: Mapping[Tensor, Group]
) -> list[Group]:
    """The usual groups in their order, and after them those that overrides make."""
    groups: dict[Any, Group] = {}
    for param, name in names.items():
        place, usual = choose(param)
        options = {key: value for key, value in (usual | own[param]).items() if value is not None}
        is_changed = bool(own[param].keys() - {"use_muon"})
        key = (is_changed, place, repr(sorted((k, _identity(v)) for k, v in options.items())))
        groups.setdefault(key, {**options, "params": []})["params"].append((name, param))
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def _identity(value: Any) -> str:
    return str(id(value)) if isinstance(value, Tensor) else repr(value)


def _share_views(groups: list[Group]) -> list[Group]:
    """Plain matrices join a group whose view concerns only 3-D weights.

    Most models then have three groups, as the schedulers in saved runs expect.
    """
    plain = [g for g in groups if g.keys() == {"params", "use_muon"} and g["use_muon"]]
    hosts = [
        group
        for group in groups
        if group.keys() == {"params", "use_muon", "matrix_view"}
        and group["matrix_view"] != "transposed"
    ]
    if not (plain and hosts) or any(param.dim() == 3 for _, param in plain[0]["params"]):
        return groups
    hosts[0]["params"] += plain[0]["params"]
    return [group for group in groups if group is not plain[0]]
