"""Reads a state dict for an optimizer. All that can fail does so here, where nothing is written."""

import copy
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compiled_optim._torch import private
from compiled_optim.compiler.operands import Role
from compiled_optim.compiler.precision import ROUNDING_STEP
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import StateSpec
from compiled_optim.engine.arrangement import program_for
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.coded import specs_as_found
from compiled_optim.engine.storage.sharding import distribute_like, is_distributed, local_part
from compiled_optim.engine.storage.slot import can_be_trained, parameter_name
from compiled_optim.engine.storage.state import check_entry

from . import masters, notes, other_codes
from .formats import upgrade


class Checked(NamedTuple):
    # What replaces each group's entries, and the state by parameter.
    options: list[Group]
    entries: dict[Any, Any]
    # What the optimizer neither knows nor has. It is kept, as a wrapper's must be.
    unknown_options: dict[str, Any]
    unknown_state: set[str]
    # The checkpoint's own "state", whose attributes count too.
    saved_state: Mapping[Any, Any]


def check(
    engine: Engine,
    inputs: StepInputs,
    checkpoint: Mapping[str, Any],
    optional: Collection[str],
    defaults: Mapping[str, Any],
) -> Checked:
    """`optional` names the options and state that a checkpoint from elsewhere may lack."""
    checkpoint = upgrade(checkpoint)
    pairs = list(zip(inputs.groups, checkpoint["param_groups"], strict=True))
    options = [_read_options(engine, group, saved, defaults) for group, saved in pairs]
    merged_groups = [group | own for group, own in zip(inputs.groups, options, strict=True)]
    merged = inputs._replace(groups=merged_groups)
    unknown_options = {
        key: value for group, saved in pairs for key, value in saved.items() if key not in group
    }

    reader = _StateReader(engine, merged, checkpoint["state"], optional)
    with torch.inference_mode(False), torch.no_grad():
        for index, (_, saved) in enumerate(pairs):
            reader.read_group(index, saved, options)
    entries = reader.finish()
    for (index, key), initial in reader.unsaved.items():
        options[index][key] = initial
    if options:
        for name in engine.outputs.by_name:
            _check_number(name, options[0].get(name, 0), Real)
    return Checked(options, entries, unknown_options, reader.unknown(), checkpoint["state"])


def has_overshot(group: Group) -> bool:
    """A finished schedule can leave lr below 0. That loads, and only a step refuses it."""
    return isinstance(group.get("lr"), Real) and group["lr"] < 0


def check_outline(checkpoint: Mapping[str, Any], groups: Sequence[Group]) -> None:
    """That it has the groups of these parameters at all. This comes before `check`."""
    for key in ("state", "param_groups"):
        if key not in checkpoint:
            found = ", ".join(map(repr, list(checkpoint)[:5])) or "no key"
            raise ValueError(f"it is no optimizer's: it has no {key!r}, but {found}")
    saved_groups = checkpoint["param_groups"]
    if not isinstance(checkpoint["state"], Mapping):
        raise ValueError(f"its 'state' is a {type(checkpoint['state']).__name__}, not a dict")
    if not (isinstance(saved_groups, Sequence) and all(_is_dict(g) for g in saved_groups)):
        raise ValueError("its 'param_groups' is not a list of dicts")
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"it has {len(saved_groups)} parameter groups, and the optimizer {len(groups)}"
        )
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        if "params" not in saved:
            raise ValueError(f"its group {index} has no 'params'")
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                f"its group {index} has {len(saved['params'])} parameters, "
                f"and the optimizer's {len(group['params'])}"
            )


def _read_options(engine: Engine, group: Group, saved: Group, defaults: Mapping[str, Any]) -> Group:
    # How state is stored is the loading optimizer's choice, and so is a precision that it names.
    own = {"params", "state_bits"}
    if group.get("precision") or defaults.get("precision"):
        own.add("precision")
    options = copy.deepcopy({key: value for key, value in saved.items() if key not in own})
    merged = {**group, **options}
    engine.algorithm.check_group({**merged, "lr": 0.0} if has_overshot(merged) else merged)
    for key, value in options.items():
        if isinstance(value, Tensor) and value.numel() == 1 and key in group:
            value.item()  # loading reads it, and must not be the first to fail at that
    return options


class _StateReader:
    def __init__(
        self,
        engine: Engine,
        inputs: StepInputs,
        state: Mapping[Any, Any],
        optional: Collection[str],
    ) -> None:
        self._algorithm = engine.algorithm
        self._inputs = inputs
        self._optional = optional
        # The saved entries that are still to be read, and by parameter those that have been.
        self._remaining = dict(state)
        self._entries: dict[Any, Any] = {}
        self._noted = set(getattr(state, notes.OTHER_KEYS, ()))
        # The keys that a rule keeps, and the others that stand beside those in some entry.
        self._known: set[str] = set()
        self._beside: set[str] = set()
        # By a parameter's name, the entries that have none of its rule's keys.
        self._bare: dict[str, dict[str, Any]] = {}
        # By group and key, the first values of the rule's numbers that the checkpoint lacks.
        self.unsaved: dict[tuple[int, str], float] = {}

    def read_group(self, index: int, saved: Group, options: list[Group]) -> None:
        group, has_stepped = self._inputs.groups[index], False
        for place, (param, number) in enumerate(zip(group["params"], saved["params"], strict=True)):
            name = parameter_name(group, index, place)
            if not _is_dict(entry := self._remaining.pop(number, {})):
                raise ValueError(f"its state for {name} is a {type(entry).__name__}, not a dict")
            if (entry := dict(entry)) and can_be_trained(param):
                if saved.get("precision") != group.get("precision"):
                    self._convert_master(entry, saved.get("precision"), group, param, name)
                has_stepped |= self._read_entry(entry, group, param, name)
            else:
                entry = copy.deepcopy(entry)
            if entry:
                self._entries[param] = entry

        self._check_options(index, saved, options, has_stepped)

    def _check_options(
        self, index: int, saved: Group, options: list[Group], has_stepped: bool
    ) -> None:
        """That the saved group has the numbers that the rule reads, and those that it keeps."""
        group = self._inputs.groups[index]
        if (param := next(filter(can_be_trained, group["params"]), None)) is None:
            return
        program = self._program(group, param, nonzero=True)
        self._known.update(program.states)
        for _, (key, _), _ in program.refs(Role.HYPER):
            if not (key in saved or key in self._optional or key in program.numbers):
                raise ValueError(f"its group {index} has no {key!r}")
        for key, spec in program.numbers.items():
            owner = index if spec.per == "group" else 0
            if options[owner].get(key) is not None:
                _check_number(key, options[owner][key], Real | Tensor)
            elif has_stepped and not spec.optional and key not in self._optional:
                raise ValueError(f"it has state, but its group {owner} has no {key!r}")
            else:
                self.unsaved[owner, key] = spec.initial

    def finish(self) -> dict[Any, Any]:
        """A wrapper's keys may be there before a parameter's first update. Others are state."""
        harmless = self._beside | self._noted | self._live_keys()
        for name, entry in self._bare.items():
            if not all(key in harmless or _is_label(key, value) for key, value in entry.items()):
                raise ValueError(f"its state for {name} has none of this optimizer's keys")
        unlisted = [
            key
            for key, value in self._remaining.items()
            if _is_dict(value) and (isinstance(key, int) or not self._known.isdisjoint(value))
        ]
        if unlisted:
            raise ValueError(f"it has state for {unlisted[:5]}, which no group lists")
        return self._entries | copy.deepcopy(self._remaining)

    def unknown(self) -> set[str]:
        keys = self._beside.union(*self._bare.values()) - self._known - self._live_keys()
        return {key for key in keys if isinstance(key, str)}

    def _live_keys(self) -> set[Any]:
        return {key for entry in self._inputs.state.values() if _is_dict(entry) for key in entry}

    def _program(self, group: Group, param: Tensor, nonzero: bool) -> Program:
        return program_for(self._algorithm, self._inputs, group, param, nonzero=nonzero)

    def _convert_master(
        self, entry: dict[str, Any], precision: Any, group: Group, param: Tensor, name: str
    ) -> None:
        if (key := masters.KEYS.get(precision)) is None:
            return
        bits = entry.pop(key, None)
        if isinstance(bits, Tensor):
            bits = _readable(bits, masters.SPECS[key], param, f"its {key!r} for {name}")
            masters.convert(entry, key, bits, self._program(group, param, True), param)

    def _read_entry(self, entry: dict[str, Any], group: Group, param: Tensor, name: str) -> bool:
        """Make its values safe to copy. Return whether it has any of the rule's state."""
        least, fullest = (self._program(group, param, nonzero) for nonzero in (False, True))
        for key in fullest.states.keys() & entry.keys():
            # torch.distributed.checkpoint puts an empty dict for a key that was not saved.
            if entry[key] is None or (_is_dict(entry[key]) and not entry[key]):
                del entry[key]
        if ROUNDING_STEP not in fullest.states:
            entry.pop(ROUNDING_STEP, None)
        other_codes.translate(
            entry,
            fullest,
            param,
            lambda value, spec, key: _readable(value, spec, param, f"its {key!r} for {name}"),
        )
        needed = specs_as_found(entry, least)
        known = specs_as_found(entry, fullest) | needed
        self._known.update(known)
        others = {key: value for key, value in entry.items() if key not in known}
        entry.update({key: _copied(value, key, name) for key, value in others.items()})
        if known.keys().isdisjoint(entry):
            if any(not spec.optional for spec in needed.values()):
                self._bare[name] = others
            else:
                self._beside.update(others)
            return False
        self._beside.update(others)
        for key, spec in known.items():
            if key in entry:
                what = f"its {key!r} for {name}"
                entry[key] = _readable(entry[key], spec, param, what)
                if (
                    spec.per != "tensor"
                    and _holds_integers(entry[key])
                    and _holds_floats(fullest, key)
                ):
                    raise ValueError(f"{what} has dtype {entry[key].dtype}, as quantized state has")
            elif key in needed and not spec.optional and key not in self._optional:
                raise ValueError(f"it has no {key!r} for {name}")
        return True


def _readable(value: Any, spec: StateSpec, param: Tensor, what: str) -> Any:
    """The value as plain memory that is split as the parameter is. Most tensors are so already."""
    check_entry(value, spec, param, what)
    if not isinstance(value, Tensor):
        return value
    try:
        if is_distributed(value):
            if spec.per in ("tensor", "column") or not is_distributed(param):
                return _plain(value.full_tensor())  # type: ignore[attr-defined]
            return distribute_like(_plain(local_part(value, param)), param, value.shape)
        return _plain(value)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        message = f"{what} is a {type(value).__name__} whose values cannot be read ({error})"
        raise ValueError(message) from error


def _holds_integers(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex())


def _holds_floats(program: Program, key: str) -> bool:
    spec = program.states.get(key)
    return key in program.coded or (spec is not None and spec.dtype.is_floating_point)


def _plain(value: Tensor) -> Tensor:
    if type(value) in (Tensor, nn.Parameter):
        return value.to_dense()
    plain = torch.empty(value.shape, dtype=value.dtype, device=value.device)
    plain.copy_(value)
    return plain


def _copied(value: Any, key: str, name: str) -> Any:
    """Plain tensors wait to be copied where they belong."""
    if type(value) is dict:
        return {inner: _copied(item, key, name) for inner, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, key, name) for item in value)
    if isinstance(value, Tensor) and private.is_fake(value):
        raise ValueError(f"its {key!r} for {name} is a fake or meta tensor, which has no values")
    if type(value) is Tensor:
        return value
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_label(key: Any, value: Any) -> bool:
    return key != "step" and (value is None or isinstance(value, str | Real))


def _check_number(name: str, value: Any, kinds: Any) -> None:
    if not isinstance(value, kinds) or (isinstance(value, Tensor) and value.numel() != 1):
        raise ValueError(f"its {name!r} is not a number: {value!r}")
