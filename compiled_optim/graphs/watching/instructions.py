"""A code object's instructions, in the form in which the tracer looks them up."""

import dis
import functools
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_STORE_OF = {"LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_DEREF": "STORE_DEREF"}


class Instruction(NamedTuple):
    name: str
    arg: int
    value: Any
    # How many values it adds to the stack, if it does not jump.
    growth: int
    next_offset: int
    # Whether it loads a place only for `place += constant`.
    is_count: bool


@functools.lru_cache(4096)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By their offsets. One with a long argument may be reported at the offset of its prefix."""
    listed = list(dis.get_instructions(code))
    real = [each for each in listed if each.opname != "EXTENDED_ARG"]
    found: dict[int, Instruction] = {}
    following = {one.offset: other.offset for one, other in pairwise(listed)}
    index = 0
    for each in listed:
        own = real[index]
        growth = dis.stack_effect(own.opcode, own.arg, jump=False)
        is_count = _is_count(real, index)
        found[each.offset] = Instruction(
            own.opname, own.arg or 0, own.argval, growth, following.get(own.offset, -1), is_count
        )
        if each is own:
            index += 1
    return found


def _is_count(steps: list[dis.Instruction], index: int) -> bool:
    """Whether the instruction at `index` begins `place += integer` or `place -= integer`."""
    if index + 3 >= len(steps):
        return False
    load, constant, operation, store = steps[index : index + 4]
    is_added = operation.opname == "BINARY_OP" and operation.argrepr in ("+=", "-=")
    is_constant = constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    if not (is_added and is_constant and type(constant.argval) is int):
        return False
    if load.opname in _STORE_OF:
        return (store.opname, store.argval) == (_STORE_OF[load.opname], load.argval)
    # The owner was copied for the load, and is swapped back for the store.
    return store.opname == "SWAP" and steps[index - 1].opname == "COPY"
