"""Gives Hugging Face's Trainer any of our optimizers, with Trainer's own hyper-parameters."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim.optimizers.adan import Adan
from compiled_optim.optimizers.muon import Muon

from .create import create
from .lookup import find_class
from .parameters import select_params
from .switch import paused

_DECAY_KEYS = ("weight_decay", "decay")


def use_in_trainer(trainer: Any, name: Any = "adamw", **options: Any) -> None:
    """Have a `transformers.Trainer` train with `create(name, model, **options)`.

        trainer = Trainer(model, arguments, train_dataset=data)
        compiled_optim.use_in_trainer(trainer, "muon", state_bits=8)
        trainer.train()

    Each parameter gets the learning rate and weight decay that Trainer would have given it, and
    under a rule with betas also Trainer's betas and epsilon; Adan keeps its own betas. Muon's
    updates are scaled to AdamW's size (arXiv:2502.16982), so that the one rate suits both.

    The optimizer is built whenever Trainer would build its own, so `model_init`, FSDP and resuming
    work as usual. Under DDP it gets the `process_group`, so that the ranks share any matrix work.

    Args:
        trainer: A Trainer, or one of its subclasses, that has no optimizer yet.
        name: Any optimizer that `create` takes.
        **options: For `create`. They take precedence over Trainer's values.
    """
    if not hasattr(type(trainer), "create_optimizer"):
        raise TypeError(f"use_in_trainer takes a Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None or getattr(trainer, "optimizer_cls_and_kwargs", None):
        raise ValueError(
            "this Trainer has an optimizer already: call use_in_trainer before train(), and give "
            "Trainer neither `optimizers` nor `optimizer_cls_and_kwargs`"
        )
    find_class(name)
    trainer.create_optimizer = partial(_create_optimizer, trainer, name, options)


def _create_optimizer(
    trainer: Any, name: Any, options: dict[str, Any], *args: Any, **kwargs: Any
) -> Optimizer:
    if trainer.optimizer is None:
        # Trainer's own optimizer shows what it, or a subclass, wants for each parameter.
        with paused():
            type(trainer).create_optimizer(trainer, *args, **kwargs)
        theirs: Any = trainer.optimizer
        trainer.optimizer = None
        # Trainer may pass a wrapped model, by position or by keyword.
        candidates = (*args, kwargs.get("model"), trainer.model)
        model = next(each for each in candidates if each is not None)
        if issubclass(find_class(name), Muon) and "lr" not in options:
            options = {"adjust_lr_fn": "match_rms_adamw", **options}
        if _uses_ddp(trainer):
            options = {"process_group": dist.group.WORLD, **options}
        ours = create(name, model, **options)
        _regroup(ours, theirs, trainer.args, _options_set_by_user(model, ours, options))
        trainer.optimizer = ours
    return trainer.optimizer


def _uses_ddp(trainer: Any) -> bool:
    """Whether Trainer will wrap the model in DDP over all ranks, which it does only later."""
    accelerator = trainer.accelerator
    layout = getattr(accelerator, "parallelism_config", None)
    is_split = layout is not None and layout.total_size != layout.dp_replicate_size
    # Accelerate's names for DDP are MULTI_GPU, MULTI_CPU and so on.
    return accelerator.distributed_type.name.startswith("MULTI_") and not is_split


def _options_set_by_user(
    model: nn.Module, ours: Optimizer, options: dict[str, Any]
) -> dict[Tensor, set[str]]:
    """For each parameter, the names of the options that the user has set."""
    # Muon's options apply only to its matrices, except for the decay, which all its groups share.
    for_adamw = {*options.get("adamw", ()), *options.keys() & _DECAY_KEYS}
    given = {
        param: set(for_adamw if group.get("use_muon") is False else options)
        for group in ours.param_groups
        for param in group["params"]
    }
    for selection, own in (options.get("overrides") or {}).items():
        for param in select_params(model, selection) & given.keys():
            if not isinstance(own, str):  # "muon" and "adamw" set no number
                given[param].update(own)
    return given


def _regroup(
    ours: Optimizer, theirs: Optimizer, arguments: Any, given: dict[Tensor, set[str]]
) -> None:
    """Split our groups along Trainer's, and give each part Trainer's numbers."""
    trainer_group_of = {
        p: index for index, group in enumerate(theirs.param_groups) for p in group["params"]
    }
    parts = []
    for group in ours.param_groups:
        members = defaultdict(list)
        for name, param in zip(group["param_names"], group["params"], strict=True):
            if param in trainer_group_of:
                members[trainer_group_of[param], frozenset(given[param])].append((name, param))
        own = {key: value for key, value in group.items() if key != "param_names"}
        for (index, set_by_user), params in members.items():
            numbers = _trainers_numbers(group, theirs.param_groups[index], arguments)
            if isinstance(ours, Adan):  # its betas are the rates of other averages than Adam's
                del numbers["betas"]
            if "betas_1d" in group and "betas" not in set_by_user:
                numbers["betas_1d"] = numbers["betas"]
            inherited = {key: value for key, value in numbers.items() if key not in set_by_user}
            parts.append({**own, **inherited, "params": params})
    ours.param_groups.clear()
    for part in parts:
        ours.add_param_group(part)


def _trainers_numbers(
    group: dict[str, Any], theirs: dict[str, Any], arguments: Any
) -> dict[str, Any]:
    """The values in Trainer's group `theirs`, for the options that our `group` has."""
    numbers = {"lr": theirs["lr"]}
    if "betas" in group and not group.get("use_muon"):
        betas = (arguments.adam_beta1, arguments.adam_beta2)
        eps = arguments.adam_epsilon
        if "betas" in theirs:
            betas = theirs["betas"][:2]
            eps = theirs.get("eps", eps)
        numbers["betas"] = (*betas, *group["betas"][2:])
        if "eps" in group:
            numbers["eps"] = eps
    decay = theirs.get("weight_decay", 0.0)
    if key := next((key for key in _DECAY_KEYS if key in group), None):
        numbers[key] = decay
    elif decay:
        raise ValueError(f"Trainer's weight_decay is {decay}, and this optimizer has no decay")
    return numbers
