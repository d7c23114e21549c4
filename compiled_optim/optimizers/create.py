"""Builds an optimizer by name, with the groups that a model usually gets."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .. import optimizers
from .base import BaseOptimizer
from .rule_optimizer import Extras

# These need another optimizer or a rule.
_INCOMPLETE = ("AGC", "LARS", "RuleOptimizer")
# Learned positions and class tokens are embeddings that have no module to tell them by.
_EMBEDDING_NAME = re.compile(r"(^|_)(pos|position(s|al)?|emb(ed(ding)?s?)?|tokens?)(_|$)")


def create(name: str, model: nn.Module, **options: Any) -> BaseOptimizer:
    """Build the optimizer `name`, in any case, over the trainable parameters of `model`.

    `options` go to its constructor. Vectors and scalars form a group without weight decay.
    SparseLamb gets the embeddings in a `sparse=True` group. Muon leaves embeddings, the head and
    vectors to AdamW, whose groups take what the option `adamw` holds: `adamw={"lr": 3e-4}`.
    """
    cls = _find(name)
    if not isinstance(model, nn.Module):
        raise TypeError(f"create takes a torch.nn.Module, not {type(model).__name__}")
    kind = cls.__name__
    adamw = _adamw_options(options.pop("adamw", {})) if kind == "Muon" else {}
    accepted = _keywords(cls)
    for key in sorted(options.keys() - accepted):
        raise TypeError(f"{kind} has no option {key!r}; it takes {', '.join(sorted(accepted))}")

    special: set[Tensor] = set()
    on_main = {"use_muon": True} if kind == "Muon" else {}
    on_special: dict[str, Any] = {}
    on_vectors: dict[str, Any] = dict.fromkeys({"weight_decay", "decay"} & accepted, 0.0)
    if kind == "Muon":
        special, on_special = _embeddings(model) | _head(model), {**adamw, "use_muon": False}
        on_vectors = on_special | on_vectors
    elif kind == "SparseLamb" and "sparse" not in options:
        special, on_special = _tables(model), {"sparse": True}

    groups: list[dict[str, Any]] = [{**o, "params": []} for o in (on_main, on_special, on_vectors)]
    for key, param in model.named_parameters():
        if param.requires_grad:
            place = 2 if param.dim() < 2 and on_vectors else 1 if param in special else 0
            groups[place]["params"].append((key, param))
    if not any(group["params"] for group in groups):
        raise ValueError(f"{type(model).__name__} has no parameter that requires a gradient")
    return cls([group for group in groups if group["params"]], **options)


def _find(name: str) -> Callable[..., BaseOptimizer]:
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


def _keywords(cls: Callable[..., BaseOptimizer]) -> set[str]:
    _, *arguments = inspect.signature(cls).parameters.values()
    named = {a.name for a in arguments if a.kind is not a.VAR_KEYWORD} | {*Extras.__annotations__}
    return named | _keywords(optimizers.SGD) if cls is optimizers.SGDLARS else named


def _adamw_options(options: Mapping[str, Any]) -> dict[str, Any]:
    names = ("lr", "betas", "eps", "weight_decay")
    for key in sorted(options.keys() - {*names}):
        raise TypeError(f"adamw has no option {key!r}; it takes {', '.join(names)}")
    return dict(options)


def _tables(model: nn.Module) -> set[Tensor]:
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {param for table in tables for param in table.parameters()}


def _embeddings(model: nn.Module) -> set[Tensor]:
    named = model.named_parameters()
    return _tables(model) | {p for key, p in named if _EMBEDDING_NAME.search(key.split(".")[-1])}


def _head(model: nn.Module) -> set[Tensor]:
    """The layer that a Hugging Face model names as its output, or else the last linear one."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return {
        param
        for layer in (linears[-1:] if head is None else [head])
        for param in layer.parameters()
    }
