"""Makes a state dict that loads with `weights_only`, and through torch.distributed.checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import StepInputs

from . import flat_pieces, notes
from .formats import FORMAT_VERSION, VERSION_KEY


def stamp_groups(
    engine: Engine, cls: type, groups: Sequence[Group], defaults: Mapping[str, Any]
) -> None:
    """Give the live groups just the keys that a checkpoint is to have.

    torch.distributed.checkpoint restores only those keys, and also demands them all. So groups that
    torch's class could have had get no key that torch's lack.
    """
    engine.group_keys.follow_first_group(groups)
    if groups and (skipped := engine.outputs.by_name.get("skipped_steps")) is not None:
        groups[0]["skipped_steps"] = int(skipped)

    # The keys that torch's groups lack, with the values that their absence means. The programs know
    # the constructor's precision, so torch's own rounding needs no key.
    implied = {"seed": 0, "precision": "native" if defaults.get("precision") == "native" else None}
    is_like_torch = _replaces_a_torch_class(cls) and all(
        group.get(key, value) == value
        for group in (defaults, *groups)
        for key, value in implied.items()
    )
    for group in groups:
        group[VERSION_KEY] = FORMAT_VERSION
        if is_like_torch:
            for key in implied:
                group.pop(key, None)
            if group.get("state_bits") != 8:
                del group[VERSION_KEY]


def finish_state_dict(engine: Engine, inputs: StepInputs, saved: dict[str, Any]) -> None:
    """Edit what torch's `state_dict` has made."""
    flat_pieces.widen(engine, inputs, saved)
    saved["state"] = notes.with_notes(engine, inputs, saved["state"])
    saved["param_groups"] = [_plain_group(engine, group) for group in saved["param_groups"]]


def _replaces_a_torch_class(cls: type) -> bool:
    *subclasses, _optimizer, _object = cls.__mro__
    return any(each.__module__.startswith("torch.optim") for each in subclasses)


def _plain_group(engine: Engine, group: Group) -> Group:
    """With Python's numbers in place of the rule's tensors, and without a rule of its own."""
    saved = {key: value for key, value in group.items() if not (key == "rule" and callable(value))}
    for name, spec in engine.group_keys.specs.items():
        if isinstance(saved.get(name), Tensor):
            saved[name] = int(saved[name]) if spec.is_count else float(saved[name])
    return saved
