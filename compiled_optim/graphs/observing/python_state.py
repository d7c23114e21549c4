"""Sorts the places that a call has read into inputs and constants."""

from typing import Any

from torch import Tensor

from compiled_optim.graphs.values.inputs import Inputs
from compiled_optim.graphs.values.invocation import Invocation
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.log import AccessLog
from compiled_optim.graphs.watching.places import CONTENTS, Place


def split_reads(invocation: Invocation, log: AccessLog) -> tuple[Inputs, list[Place]]:
    """The call's inputs, and the places that must keep their very values."""
    read = [place for place in log.places() if place.is_read]
    recurrent = [place for place in read if _is_replaced(place)]
    data = set(map(id, invocation.parts.tensors))

    def containers_in_inputs(state: list[Place]) -> set[int]:
        return set(map(id, Inputs(invocation.call, state, log, data=data).parts.owners))

    # What lies inside an input is described with it.
    inside = containers_in_inputs([place for place in recurrent if place.kind is not CONTENTS])
    recurrent = [place for place in recurrent if id(place.owner) not in inside]
    inside |= containers_in_inputs(recurrent)

    recurrent_ids = set(map(id, recurrent))
    constant = [p for p in read if id(p.owner) not in inside and id(p) not in recurrent_ids]
    return Inputs(invocation.call, recurrent, log, ids_in(constant), data), constant


def ids_in(found: list[Place]) -> set[int]:
    """The ids of the values that these places had before the call."""
    return set(map(id, _values_in(found)))


def tensors_in(found: list[Place]) -> list[Tensor]:
    return [value for value in _values_in(found) if places.is_a(value, Tensor)]


def _is_replaced(place: Place) -> bool:
    return place.is_written and place.kind.put is not None and not place.holds()


def _values_in(found: list[Place]) -> list[Any]:
    values: list[Any] = []
    for place in found:
        if place.kind is not CONTENTS:
            values.append(place.before)
        elif type(place.before) is dict:
            values += place.before.values()
        else:
            values += place.before
    for value in values:  # the list grows, so nested tuples are opened too
        if places.is_a(value, tuple):
            values += tuple.__iter__(value)
    return values
