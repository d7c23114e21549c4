"""Knows whether the groups have changed, and keeps the devices' copies of their numbers current.

Nothing else remembers what a group held. A step meets one of three cases, the cheapest first:

1. Every entry is the very object that it was. There is nothing to do.
2. Only a scheduler has been at work. The numbers are sent, with no check.
3. Anything else. The groups are checked, and asked again what the rule asked them when it was
   traced. If an answer differs, the plan is out of date.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.setting import Answers

from .arrangement import NumbersInUse, setting_of
from .group_state import GroupState
from .groups import Group, is_array, options_of
from .inputs import StepInputs
from .scheduled import SCHEDULED, is_only_rescheduled
from .storage import watch
from .storage.hyper_tables import WRITTEN_IN_STEP, HyperTables

# Finds a number in the groups. It was a float at first, but may have been replaced by anything.
ReadScalar = Callable[[Sequence[Group]], float | Tensor | None]


@dataclass
class _Scalar:
    """A number that ordinary torch operations read, and so has a tensor of its own."""

    read: ReadScalar
    tensor: Tensor
    # What the tensor holds, if the host knows.
    value: float | None

    def holds(self, value: float | Tensor | None) -> bool:
        return value is None or (isinstance(value, float) and value == self.value)

    def write(self, value: float | Tensor | None) -> None:
        if isinstance(value, Tensor):
            self.value = None
            self.tensor.copy_(value.detach().reshape(()))
        elif value is not None and value != self.value:
            self.tensor.fill_(value)
            self.value = value


class Hyperparameters:
    def __init__(
        self,
        groups: Sequence[Group],
        answers: Sequence[Answers],
        in_use: NumbersInUse,
        check_group: Callable[[Group], None],
        tables: HyperTables,
        group_state: GroupState,
    ) -> None:
        """`answers` has for each group what its programs depend on."""
        self._answers = answers
        self._in_use = in_use
        self._check_group = check_group
        self._tables = tables
        self._group_state = group_state

        options = [{asked[1] for asked in own if asked[0] == "option"} for own in answers]
        self._schedulable = [SCHEDULED - names for names in options]
        # A list can change with nothing in its group being replaced, so case 1 never holds.
        self._has_list_option = any(
            isinstance(group.get(name), list)
            for group, names in zip(groups, options, strict=True)
            for name in names
        )

        # For case 1: the identities of all entries, or None if something has changed since.
        self._identities: object = None
        # For case 2: the entries when they were last known to be valid and to fit.
        self._checked_groups: list[Group] = []
        self._checked_settings: list[Any] = []

        # The numbers as they were last read, in the order of a table, and the tensors among them.
        self._values: list[Any] = []
        self._tensors: dict[int, Tensor] = {}
        self._are_immutable = True
        self._settings: dict[str, Any] = dict.fromkeys(
            tables.layout.setting_places, WRITTEN_IN_STEP
        )
        # What the groups were last given of the rule's own numbers, each with its version.
        self._published: list[tuple[Any, int]] = [(object(), 0)] * len(group_state.cells)
        self._scalars: dict[Hashable, _Scalar] = {}
        self._scalars_of_user_graphs: list[_Scalar] = []

    def follow(self, inputs: StepInputs) -> bool:
        """Send the numbers that have changed. False, with nothing sent, if an option has."""
        if self._published:
            self._take_edited_state(inputs.groups)
        if self._identities is None or not self._are_identical(inputs):
            is_scheduled = self._is_only_rescheduled(inputs.groups)
            if not (is_scheduled or self._give_same_answers(inputs.groups)):
                return False
            were_new = self._send(inputs, is_known_valid=is_scheduled)
            # A scheduler will change them again before the next step, and a capture sends nothing.
            will_change = is_scheduled and not self._published
            if not (were_new and (will_change or self._tables.is_capturing())):
                self._remember(inputs)
        if self._scalars:
            self._send_scalars(inputs.groups)
        return True

    def send(self, inputs: StepInputs) -> None:
        """Send the numbers between steps. Whether the options still fit, the next step will see."""
        if self._published:
            self._take_edited_state(inputs.groups)
        self._send(inputs, is_known_valid=self._is_only_rescheduled(inputs.groups))
        self._send_scalars(inputs.groups)
        self._tables.flush()

    def sync_user_graphs(self, groups: Sequence[Group]) -> None:
        """Give the user's own graphs what `send` has read."""
        self._tables.sync_user_graphs(self._values, self._tensors)
        for scalar in self._scalars_of_user_graphs:
            scalar.write(scalar.read(groups))

    def options_fit(self, inputs: StepInputs) -> bool:
        return (
            self._are_identical(inputs)
            or self._is_only_rescheduled(inputs.groups)
            or self._give_same_answers(inputs.groups)
        )

    def are_on_devices(self, inputs: StepInputs) -> bool:
        """Whether all are floats that the devices have already, so a replay needs nothing sent."""
        if self._tensors or not (self._tables.is_flushed() and self._are_identical(inputs)):
            return False
        return not self._scalars or all(
            scalar.holds(scalar.read(inputs.groups)) for scalar in self._scalars.values()
        )

    def tensor_addresses(self) -> list[tuple[int, int]]:
        """The place and the address of each number that is a tensor. A graph freezes both."""
        return [(place, tensor.data_ptr()) for place, tensor in self._tensors.items()]

    def open_step(
        self, arguments: Mapping[str, Any], outputs: Mapping[str, Any], is_ours: bool
    ) -> None:
        """Choose the step's tables, and write there what a graph must write at each replay."""
        self._tables.open_step(self._values, self._tensors, is_ours)
        if self._tensors or self._settings:
            self._tables.write_in_step(self._tensors, {**arguments, **outputs})

    def publish_state(self, inputs: StepInputs) -> None:
        """Put the numbers that the rule keeps into the groups. That does not count as a change."""
        were_identical = self._are_identical(inputs)
        self._publish(inputs.groups)
        if were_identical:
            self._remember(inputs)

    def scalar(
        self,
        key: Hashable,
        read: ReadScalar,
        value: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """A tensor that follows `read(groups)`, which is now `value`, as the step's tables do."""
        if self._tables.current is not self._tables.shared and self._tables.is_capturing():
            self._scalars_of_user_graphs.append(_new_scalar(read, value, dtype, device))
            return self._scalars_of_user_graphs[-1].tensor
        key = key, dtype, device
        if key not in self._scalars:
            self._scalars[key] = _new_scalar(read, value, dtype, device)
        return self._scalars[key].tensor

    def _are_identical(self, inputs: StepInputs) -> bool:
        return self._identities == watch.reader().identities(inputs.containers_of_numbers())

    def _is_only_rescheduled(self, groups: Sequence[Group]) -> bool:
        if len(groups) != len(self._checked_groups):
            return False
        return all(map(is_only_rescheduled, groups, self._checked_groups, self._schedulable))

    def _give_same_answers(self, groups: Sequence[Group]) -> bool:
        for group, answers in zip(groups, self._answers, strict=True):
            setting = setting_of(group, (), self._in_use)
            if list(map(setting.answer, answers)) != list(answers.values()):
                return False
        return True

    def _remember(self, inputs: StepInputs) -> None:
        """While the copies hold a number, no other can take its address and pass for it."""
        if self._are_immutable and not self._has_list_option:
            self._checked_groups = list(map(options_of, inputs.groups))
            self._checked_settings = list(inputs.settings.values())
            self._identities = watch.reader().identities(inputs.containers_of_numbers())

    def _send(self, inputs: StepInputs, is_known_valid: bool) -> bool:
        """Write the numbers into the shared tables if they are new, and say whether they were."""
        self._identities = None
        values, tensors = self._read(inputs)
        needs_check = not is_known_valid and values != self._values
        if needs_check or (tensors and any(tensor.numel() != 1 for tensor in tensors.values())):
            for group in inputs.groups:
                self._check_group(group)
        self._values, self._tensors = values, tensors
        are_new = values != self._tables.shared.values
        # A copy that is made during a capture would be replayed for ever.
        if are_new and not self._tables.is_capturing():
            self._tables.shared.write(values)
        return are_new

    def _read(self, inputs: StepInputs) -> tuple[list[Any], dict[int, Tensor]]:
        layout, groups, kept = self._tables.layout, inputs.groups, self._group_state.by_name
        values: list[Any] = [0.0] * layout.length
        tensors: dict[int, Tensor] = {}
        self._are_immutable = True
        for place, group, name, item in layout.entries:
            value: Any = kept[name][group] if name in kept else groups[group].get(name)
            if item is not None and value is not None:
                self._are_immutable &= type(value) is tuple
                value = value[item]
            values[place] = value if type(value) is float else self._on_host(value, place, tensors)
        for name, place in layout.setting_places.items():
            # A setting that is left out keeps its value.
            value = self._settings[name] = inputs.settings.get(name, self._settings[name])
            values[place] = self._on_host(value, place, tensors)
        return values, tensors

    def _on_host(self, value: Any, place: int, tensors: dict[int, Tensor]) -> Any:
        """What stands for the value in the list of values. A tensor is noted in `tensors`."""
        if is_tensor(value):
            tensors[place] = value
            return WRITTEN_IN_STEP
        if is_array(value):
            self._are_immutable = False
            return value.item()
        return value

    def _send_scalars(self, groups: Sequence[Group]) -> None:
        if not self._tables.is_capturing():
            for scalar in self._scalars.values():
                scalar.write(scalar.read(groups))

    def _take_edited_state(self, groups: Sequence[Group]) -> None:
        """A user or a load may have replaced one of the rule's own numbers, or written into it."""
        edits = []
        for cell, (published, version) in zip(
            self._group_state.cells, self._published, strict=True
        ):
            value: Any = groups[cell.group].get(cell.name)
            if value is not published or private.version_of(published) != version:
                cuda.refuse_capture(f"a group's {cell.name!r} has been changed")
                edits.append((cell, value))
        if edits or (self._group_state.is_aliased and not cuda.is_any_capturing()):
            self._group_state.take_edits(edits)
            self._publish(groups)

    def _publish(self, groups: Sequence[Group]) -> None:
        if (values := self._group_state.publish(groups)) is not None:
            self._published = [(value, private.version_of(value)) for value in values]


def _new_scalar(
    read: ReadScalar, value: float, dtype: torch.dtype, device: torch.device
) -> _Scalar:
    with cuda.outside_capture(device), torch.inference_mode(False):
        return _Scalar(read, torch.full((), value, dtype=dtype, device=device), value)
