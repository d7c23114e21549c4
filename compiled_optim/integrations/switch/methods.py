"""What `enable` puts behind the methods of torch's optimizers.

These patches stay for the rest of the process, because a switched optimizer outlives the block
that it was built in. For any other optimizer, they do just what torch's methods do.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim._torch import patching, private
from compiled_optim.core.base import Closure, evaluate
from compiled_optim.integrations.convert import before_converting
from compiled_optim.integrations.equivalents import torch_class_of

from . import portable
from .status import profiler
from .switched import register, switches


@private.untraced
def adopt(optimizer: Optimizer, options: dict[str, Any], is_copy: bool) -> None:
    """Switch an optimizer that has just been built, copied or unpickled."""
    if (switch := register(optimizer, options)) is None:
        return
    _patch_base_class()
    if not _patch_step(torch_class_of(type(optimizer))):
        switch.leave_to_torch("its step has been replaced")
        return
    # torch labels each step for torch.profiler, which costs as much as a small model's update.
    patching.rehook_step(type(optimizer), lambda step: private.hooked_step(step, _is_switched))
    if is_copy:
        if portable.needs_our_load(optimizer.state) and switch.ensure_delegate():
            _restore_exact_values(optimizer)
    elif profiler.take_step is None:  # `profile` has to time the build, so it must not start early
        switch.order_kernels()


def _restore_exact_values(optimizer: Optimizer) -> None:
    for param, entry in list(optimizer.state.items()):
        if isinstance(entry, dict):
            optimizer.state[param] = portable.with_exact_values(entry)


def _is_switched(optimizer: Optimizer) -> bool:
    return id(optimizer) in switches and not profiler.is_suspended


@functools.cache
def _patch_step(torch_class: type[Optimizer]) -> bool:
    """Replace the body of torch's step, which hooks, subclasses and a script's patches all reach.

    Returns False if the body cannot be found.
    """
    if torch_class is torch.optim.AdamW:  # it takes Adam's step
        return _patch_step(torch.optim.Adam)
    cell = patching.body_cell(f"{torch_class.__name__}.step", torch_class.step)
    if cell is None:
        return False
    torch_step = cell.cell_contents

    @functools.wraps(torch_step)
    def step(self: Optimizer, closure: Closure | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None:
            _leave_to_dynamo(id(self))
            return torch_step(self, closure)
        switch = switches.get(id(self))
        if switch is not None and profiler.take_step is not None:
            return profiler.take_step(switch, torch_class, torch_step, closure)
        if switch is None or not switch.takes_step(torch_class):
            return torch_step(self, closure)
        loss = evaluate(closure)
        if not switch.step():
            torch_step(self)
        return loss

    cell.cell_contents = step
    return True


@patching.run_while_tracing
def _leave_to_dynamo(identity: int) -> None:
    """This is permanent, because a step that Dynamo has compiled never reaches our code again."""
    _leave_to_torch(identity, "the script compiles its step")


@private.untraced
def _leave_to_torch(identity: int, reason: str) -> None:
    if switch := switches.get(identity):
        switch.leave_to_torch(reason)


@functools.cache
def _patch_base_class() -> None:
    base: Any = Optimizer
    base.state_dict = _saving_as_torch(base.state_dict)
    base.load_state_dict = _loading_exactly(base.load_state_dict)
    base.__getstate__ = _pickling_as_torch(base.__getstate__)
    base.explain = _SwitchAttribute("explain", lambda switch: switch.explain)
    base.compiled = _SwitchAttribute("compiled", lambda switch: switch.is_compiled())
    before_converting.append(_drop_delegate)


def _drop_delegate(optimizer: Optimizer) -> None:
    if switch := switches.get(id(optimizer)):
        switch.drop_delegate()


def _saving_as_torch(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    @private.untraced
    @functools.wraps(state_dict)
    def save(self: Optimizer) -> Any:
        switch = switches.get(id(self))
        if switch is None or (delegate := switch.delegate) is None:
            return state_dict(self)

        def convert(_: Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = portable.state_for_saving(
                delegate, saved["state"], switch.differs_from_torch()
            )

        # The script's own hooks must see torch's form, so ours runs first.
        with self.register_state_dict_post_hook(convert, prepend=True):
            return state_dict(self)

    return save


def _loading_exactly(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    @private.untraced
    @functools.wraps(load_state_dict)
    def load(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if (switch := switches.get(id(self))) is None:
            return load_state_dict(self, state_dict)
        # Our pre hook runs last, so this is the state dict as the script's own hooks leave it.
        saved: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: saved.update(given)),
            self.register_load_state_dict_post_hook(lambda _: switch.load(saved), prepend=True),
        ):
            load_state_dict(self, state_dict)

    return load


def _pickling_as_torch(getstate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getstate)
    def get_state(self: Optimizer) -> Any:
        attributes = getstate(self)
        switch = switches.get(id(self))
        if switch is None or switch.delegate is None:
            return attributes
        entries = portable.entries_for_torch_step(switch.delegate, switch.differs_from_torch())
        if all(entry is self.state[param] for param, entry in entries.items()):
            return attributes
        return {**attributes, "state": defaultdict(dict, {**self.state, **entries})}

    return get_state


class _SwitchAttribute:
    """An attribute that only switched optimizers have. The script may still set its own."""

    def __init__(self, name: str, get: Callable[[Any], Any]) -> None:
        self._name = name
        self._get = get

    def __get__(self, optimizer: object, cls: type) -> Any:
        if (switch := switches.get(id(optimizer))) is not None:
            return self._get(switch)
        # A subclass may have it from a base that comes after torch's.
        for base in cls.__mro__[cls.__mro__.index(Optimizer) + 1 :]:
            if self._name in vars(base):
                return getattr(super(Optimizer, optimizer or cls), self._name)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {self._name!r}")
