"""Follows one running frame, instruction by instruction.

Python tells a tracer which instruction comes next, but not what is on its stack. So this keeps a
stack of its own, with the real object wherever that can be known, and UNKNOWN elsewhere. An
instruction that is not named here counts as native code that has read what it takes.
"""

import sys
from collections.abc import Callable
from importlib.util import resolve_name
from types import CodeType, FrameType
from typing import Any

from . import calls, places
from .closures import CELL_CONTENTS, Cells
from .instructions import Instruction, instructions_of
from .items import is_key
from .objects import UNKNOWN, PendingResult
from .places import ENTRY, FIELD, MISSING, is_a
from .watcher import Watcher

# The empty slot beside a callee that is not a method.
_NULL: Any = object()
_SUBSCRIPT = 26  # the argument of BINARY_OP, from Python 3.14


class FrameInterpreter:
    """Interprets one frame's instructions just ahead of Python, and logs what each will touch."""

    def __init__(self, watcher: Watcher, frame: FrameType, cells: Cells | None) -> None:
        """`cells` are those of the frame that has made this function, if it is a new one."""
        self._watcher = watcher
        self._cells = cells
        self._instructions = instructions_of(frame.f_code)
        self._stack: list[Any] = []
        self._last: Instruction | None = None
        self._keyword_count = 0
        # The code whose result will be on top of the stack.
        self.awaited: CodeType | None = None
        # The arguments of a callee that is not known, until it shows itself.
        self.pending_arguments: list[Any] | None = None
        # The code of the functions that it has made, until the tracer takes it.
        self.made: list[CodeType] = []
        self._on_next: Callable[[], None] | None = None

    def step(self, frame: FrameType) -> None:
        """The frame is about to run its next instruction."""
        instruction = self._instructions[frame.f_lasti]
        last = self._last
        if last is not None and frame.f_lasti != last.next_offset:
            if instruction == last:  # its prefix was reported too
                return
            if last.name in ("FOR_ITER", "SEND"):
                self._stack.clear()  # a jump leaves another stack than going on does
        elif last is not None and last.name.endswith("OR_POP"):
            self._pop(1)
        for argument in self.pending_arguments or ():
            self._watcher.escapes.note(argument, is_deep=True)
        if self._on_next is not None:
            self._on_next()
        self._last = instruction
        self.awaited = None
        self.pending_arguments = None
        self._on_next = None
        self._watcher.log.is_counting = instruction.is_count
        _HANDLERS.get(instruction.name, FrameInterpreter._other)(self, instruction, frame)
        self._watcher.log.is_counting = False

    def unwind(self) -> None:
        """An exception has left a stack of unknown depth."""
        self._stack.clear()
        self._last = self.awaited = self._on_next = None

    def receive(self, value: Any) -> None:
        """What the awaited code has returned."""
        self._stack[-1] = value
        self.awaited = None

    def cells(self, frame: FrameType) -> Cells:
        if self._cells is None:
            has_any = set(frame.f_code.co_freevars) - {"__class__"}
            self._cells = self._watcher.objects.closures.cells_of(frame) if has_any else {}
        return self._cells

    def _pop(self, count: int) -> list[Any]:
        """The top `count` values. Whatever lies below the known part of the stack is UNKNOWN."""
        stack = self._stack
        stack[:0] = [UNKNOWN] * (count - len(stack))
        taken = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return taken

    def _push(self, value: Any, beside: int = 0) -> None:
        self._stack += [_NULL] * beside
        if type(value) is PendingResult:
            self.awaited = value.code
            value = UNKNOWN
        self._stack.append(UNKNOWN if value is MISSING else value)

    def _other(self, instruction: Instruction, _: FrameType, is_deep: bool = False) -> None:
        """Any other instruction. What it takes escapes, and what it gives is UNKNOWN."""
        taken = max(1 - instruction.growth, 1)
        for value in self._pop(taken):
            if value is not _NULL:
                self._watcher.escapes.note(value, is_deep)
        self._stack += [UNKNOWN] * (taken + instruction.growth)

    def _other_deeply(self, instruction: Instruction, frame: FrameType) -> None:
        if instruction.growth > 0:  # an empty container
            self._stack.append(UNKNOWN)
        else:
            self._other(instruction, frame, is_deep=True)

    def _blind(self, instruction: Instruction, _: FrameType) -> None:
        """It only drops values, or adds some that are of no interest."""
        self._pop(max(-instruction.growth, 0))
        self._stack += [UNKNOWN] * instruction.growth

    def _nothing(self, *_: Any) -> None:
        pass

    def _compare_identity(self, *_: Any) -> None:
        self._pop(2)
        self._stack.append(UNKNOWN)

    def _test(self, instruction: Instruction, _: FrameType) -> None:
        self._watcher.items.measure(self._pop(1)[0], places.IS_FILLED)
        self._stack += [UNKNOWN] * (1 + instruction.growth)

    def _test_and_keep(self, *_: Any) -> None:
        (value,) = self._pop(1)
        self._stack.append(value)
        self._watcher.items.measure(value, places.IS_FILLED)

    def _match_class(self, *_: Any) -> None:
        self._watcher.escapes.note_attributes(self._pop(3)[0])
        self._stack.append(UNKNOWN)

    def _push_null(self, *_: Any) -> None:
        self._stack.append(_NULL)

    def _copy(self, instruction: Instruction, _: FrameType) -> None:
        values = self._pop(instruction.arg)
        self._stack += [*values, values[0]]

    def _swap(self, instruction: Instruction, _: FrameType) -> None:
        values = self._pop(instruction.arg)
        values[0], values[-1] = values[-1], values[0]
        self._stack += values

    def _load_constant(self, instruction: Instruction, _: FrameType) -> None:
        self._stack.append(instruction.value)
        if type(instruction.value) is CodeType:
            self.made.append(instruction.value)

    def _load_local(self, instruction: Instruction, frame: FrameType) -> None:
        names = instruction.value if type(instruction.value) is tuple else [instruction.value]
        values = frame.f_locals
        for name in names:
            self._push(self._watcher.objects.name(values.get(name, UNKNOWN), name, is_local=True))

    def _store_and_load_local(self, instruction: Instruction, frame: FrameType) -> None:
        stored, loaded = instruction.value
        (value,) = self._pop(1)
        self._push(value if stored == loaded else frame.f_locals.get(loaded, UNKNOWN))

    def _load_global(self, instruction: Instruction, frame: FrameType) -> None:
        value = self._watcher.objects.load_global(frame.f_globals, instruction.value)
        if value is MISSING:
            value = self._watcher.objects.load_global(frame.f_builtins, instruction.value)
        self._push(value, instruction.growth - 1)

    def _store_global(self, instruction: Instruction, frame: FrameType) -> None:
        self._pop(-instruction.growth)
        self._watcher.log.write(ENTRY, frame.f_globals, instruction.value, instruction.value)

    def _old_cells(self, name: str, frame: FrameType) -> list[Any]:
        if name not in frame.f_code.co_freevars or name == "__class__":
            return []
        return list(filter(self._watcher.objects.is_old, self.cells(frame).get(name, ())))

    def _load_cell(self, instruction: Instruction, frame: FrameType) -> None:
        name = instruction.value
        cells = self._old_cells(name, frame)
        for cell in cells:
            self._watcher.log.read(FIELD, cell, CELL_CONTENTS, name)
        self._push(self._watcher.objects.name(frame.f_locals.get(name, UNKNOWN), name, not cells))

    def _store_cell(self, instruction: Instruction, frame: FrameType) -> None:
        self._pop(-instruction.growth)
        cells = self._old_cells(instruction.value, frame)
        log = self._watcher.log
        for cell in cells:
            if len(cells) == 1:
                log.write(FIELD, cell, CELL_CONTENTS, instruction.value)
            else:  # the log sees afterwards which of them has changed
                log.read(FIELD, cell, CELL_CONTENTS, instruction.value)

    def _load_attribute(self, instruction: Instruction, _: FrameType) -> None:
        self._push(
            self._watcher.attributes.load(self._pop(1)[0], instruction.value), instruction.growth
        )

    def _load_super_attribute(self, instruction: Instruction, _: FrameType) -> None:
        function, *arguments = self._pop(3)
        owner = calls.call(self._watcher, function, arguments, [])
        owner = owner if type(owner) is super else UNKNOWN
        self._push(self._watcher.attributes.load(owner, instruction.value), instruction.growth + 2)

    def _store_attribute(self, instruction: Instruction, _: FrameType) -> None:
        *values, owner = self._pop(-instruction.growth)
        if instruction.value == "__dict__" and values:
            self._watcher.objects.is_old(values[0])
        self._watcher.attributes.store(owner, instruction.value)

    def _load_item(self, *_: Any) -> None:
        self._push(self._watcher.items.load(*self._pop(2)))

    def _operate(self, instruction: Instruction, frame: FrameType) -> None:
        if instruction.arg == _SUBSCRIPT:
            self._load_item()
        else:
            self._other(instruction, frame)

    def _store_item(self, *_: Any) -> None:
        _value, owner, key = self._pop(3)
        self._watcher.items.store(owner, key)

    def _delete_item(self, *_: Any) -> None:
        owner, key = self._pop(2)
        if is_a(owner, dict):
            self._watcher.items.store(owner, key)
        else:
            self._watcher.escapes.note(owner)

    def _contains(self, *_: Any) -> None:
        key, owner = self._pop(2)
        if is_a(owner, dict) and is_key(key):
            self._watcher.items.load_entry(owner, key)
        else:
            self._watcher.escapes.note(owner)
        self._stack.append(UNKNOWN)

    def _build_tuple(self, instruction: Instruction, _: FrameType) -> None:
        self._stack.append(tuple(self._pop(instruction.arg)))

    def _add_to_container(self, instruction: Instruction, _: FrameType) -> None:
        for value in self._pop(-instruction.growth):
            self._watcher.escapes.note(value, is_deep=True)

    def _merge_into_container(self, *_: Any) -> None:
        self._watcher.escapes.note(self._pop(1)[0])

    def _name_keywords(self, instruction: Instruction, frame: FrameType) -> None:
        self._keyword_count = len(frame.f_code.co_consts[instruction.arg])

    def _call(self, instruction: Instruction, frame: FrameType) -> None:
        if instruction.name == "CALL_KW":
            (names,) = self._pop(1)
            self._keyword_count = len(names) if type(names) is tuple else 0
        callee, *args = (value for value in self._pop(instruction.arg + 2) if value is not _NULL)
        cut = len(args) - self._keyword_count
        self._keyword_count = 0
        if callee is super and not args:
            code = frame.f_code
            values = frame.f_locals
            args = [values.get(name, UNKNOWN) for name in ("__class__", *code.co_varnames[:1])]
            cut = len(args)
        self._invoke(callee, args[:cut], args[cut:])

    def _call_with_stars(self, instruction: Instruction, _: FrameType) -> None:
        taken = [value for value in self._pop(1 - instruction.growth) if value is not _NULL]
        callee, args, *keywords = taken
        self._watcher.escapes.note(args)
        self._invoke(callee, list(args) if type(args) in (tuple, list) else [UNKNOWN], keywords)

    def _invoke(self, callee: Any, args: list[Any], keywords: list[Any]) -> None:
        if callee is UNKNOWN:
            self.pending_arguments = [*args, *keywords]
            self._stack.append(UNKNOWN)
        else:
            self._push(calls.call(self._watcher, callee, args, keywords))

    def _import(self, instruction: Instruction, frame: FrameType) -> None:
        level, members = self._pop(2)
        self._stack.append(UNKNOWN)
        name = instruction.value
        package = frame.f_globals.get("__package__")

        def find_module() -> None:
            whole = resolve_name("." * level + name, package) if members else name.split(".")[0]
            self._stack[-1] = self._watcher.objects.name(sys.modules.get(whole, UNKNOWN), whole)

        self._on_next = find_module if type(level) is int else None

    def _import_member(self, instruction: Instruction, _: FrameType) -> None:
        (module,) = self._pop(1)
        self._stack.append(module)
        self._push(self._watcher.attributes.load(module, instruction.value))


# The instructions of every Python from 3.11 on.
_NAMES_BY_HANDLER: dict[Callable[..., None], list[str]] = {
    FrameInterpreter._nothing: [
        "NOP",
        "NOT_TAKEN",
        "RESUME",
        "PRECALL",
        "MAKE_CELL",
        "COPY_FREE_VARS",
        "DELETE_FAST",
        "JUMP_FORWARD",
        "JUMP_BACKWARD",
        "JUMP_BACKWARD_NO_INTERRUPT",
    ],
    FrameInterpreter._blind: [
        "POP_TOP",
        "POP_ITER",
        "STORE_FAST",
        "STORE_FAST_STORE_FAST",
        "RETURN_VALUE",
        "LOAD_CLOSURE",
        "FOR_ITER",
        "LOAD_FAST_AND_CLEAR",
        "POP_JUMP_IF_NONE",
        "POP_JUMP_IF_NOT_NONE",
        "POP_JUMP_FORWARD_IF_NONE",
        "POP_JUMP_FORWARD_IF_NOT_NONE",
        "POP_JUMP_BACKWARD_IF_NONE",
        "POP_JUMP_BACKWARD_IF_NOT_NONE",
        "LOAD_ASSERTION_ERROR",
        "LOAD_COMMON_CONSTANT",
        "LOAD_BUILD_CLASS",
        "POP_EXCEPT",
        "RETURN_CONST",
    ],
    FrameInterpreter._test: [
        "TO_BOOL",
        "UNARY_NOT",
        "POP_JUMP_IF_TRUE",
        "POP_JUMP_IF_FALSE",
        "POP_JUMP_FORWARD_IF_TRUE",
        "POP_JUMP_FORWARD_IF_FALSE",
        "POP_JUMP_BACKWARD_IF_TRUE",
        "POP_JUMP_BACKWARD_IF_FALSE",
    ],
    FrameInterpreter._other_deeply: [
        "BUILD_LIST",
        "BUILD_SET",
        "BUILD_MAP",
        "BUILD_CONST_KEY_MAP",
        "COMPARE_OP",
    ],
    FrameInterpreter._add_to_container: ["LIST_APPEND", "SET_ADD", "MAP_ADD"],
    FrameInterpreter._merge_into_container: [
        "LIST_EXTEND",
        "SET_UPDATE",
        "DICT_UPDATE",
        "DICT_MERGE",
    ],
    FrameInterpreter._test_and_keep: ["JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"],
    FrameInterpreter._match_class: ["MATCH_CLASS"],
    FrameInterpreter._compare_identity: ["IS_OP"],
    FrameInterpreter._push_null: ["PUSH_NULL"],
    FrameInterpreter._copy: ["COPY"],
    FrameInterpreter._swap: ["SWAP"],
    FrameInterpreter._load_constant: ["LOAD_CONST", "LOAD_SMALL_INT"],
    FrameInterpreter._load_local: [
        "LOAD_FAST",
        "LOAD_FAST_CHECK",
        "LOAD_FAST_LOAD_FAST",
        "LOAD_FAST_BORROW",
        "LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    ],
    FrameInterpreter._store_and_load_local: ["STORE_FAST_LOAD_FAST"],
    FrameInterpreter._load_global: ["LOAD_GLOBAL"],
    FrameInterpreter._store_global: ["STORE_GLOBAL", "DELETE_GLOBAL"],
    FrameInterpreter._load_cell: ["LOAD_DEREF"],
    FrameInterpreter._store_cell: ["STORE_DEREF", "DELETE_DEREF"],
    FrameInterpreter._load_attribute: ["LOAD_ATTR", "LOAD_METHOD"],
    FrameInterpreter._load_super_attribute: ["LOAD_SUPER_ATTR"],
    FrameInterpreter._store_attribute: ["STORE_ATTR", "DELETE_ATTR"],
    FrameInterpreter._load_item: ["BINARY_SUBSCR"],
    FrameInterpreter._operate: ["BINARY_OP"],
    FrameInterpreter._store_item: ["STORE_SUBSCR"],
    FrameInterpreter._delete_item: ["DELETE_SUBSCR"],
    FrameInterpreter._contains: ["CONTAINS_OP"],
    FrameInterpreter._build_tuple: ["BUILD_TUPLE"],
    FrameInterpreter._name_keywords: ["KW_NAMES"],
    FrameInterpreter._call: ["CALL", "CALL_KW"],
    FrameInterpreter._call_with_stars: ["CALL_FUNCTION_EX"],
    FrameInterpreter._import: ["IMPORT_NAME"],
    FrameInterpreter._import_member: ["IMPORT_FROM"],
}
_HANDLERS = {name: each for each, names in _NAMES_BY_HANDLER.items() for name in names}
