"""What `enable` puts behind the methods of torch's optimizers.

These stay for the rest of the process, since a switched optimizer outlives the block that it was
built in. For any other optimizer they do just what torch's do.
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

from . import portable
from .enabling import status
from .switched import register, stock_class, switches


@private.untraced
def adopt(optimizer: Optimizer, options: dict[str, Any], is_copy: bool) -> None:
    """Switch an optimizer that has just been built, copied or unpickled."""
    if (switch := register(optimizer, options)) is None:
        return
    _patch_base_class()
    if not _patch_step(stock_class(type(optimizer))):
        switch.leave("its step has been replaced")
        return
    # The profiler's label alone costs as much as a small model's update.
    patching.rehook_step(type(optimizer), lambda step: private.hooked_step(step, _is_switched))
    if is_copy and portable.needs_our_load(optimizer.state) and switch.start():
        entries = [item for item in optimizer.state.items() if isinstance(item[1], dict)]
        optimizer.state.update({param: portable.restored(entry) for param, entry in entries})
    elif not is_copy and status.trial is None:  # which would not know how long that has taken
        switch.anticipate()


def _is_switched(optimizer: Optimizer) -> bool:
    return id(optimizer) in switches and not status.is_resting


@functools.cache
def _patch_step(torchs: type[Optimizer]) -> bool:
    """Put ours inside torch's step, where hooks, subclasses and a script's patches all end up."""
    if torchs is torch.optim.AdamW:  # it takes Adam's step
        return _patch_step(torch.optim.Adam)
    cell = patching.body_cell(f"{torchs.__name__}.step", torchs.step)
    if cell is None:
        return False
    torchs_step = cell.cell_contents

    @functools.wraps(torchs_step)
    def step(self: Optimizer, closure: Closure | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None:
            _leave_to_dynamo(id(self))
            return torchs_step(self, closure)
        switch = switches.get(id(self))
        if switch is not None and status.trial is not None:
            return status.trial(switch, torchs, torchs_step, closure)
        if switch is None or not switch.takes_step(torchs):
            return torchs_step(self, closure)
        loss = evaluate(closure)
        if not switch.step():
            torchs_step(self)
        return loss

    cell.cell_contents = step
    return True


@patching.run_while_tracing
def _leave_to_dynamo(identity: int) -> None:
    """For good, since the compiled step will not ask again."""
    _leave(identity, "the script compiles its step")


@private.untraced
def _leave(identity: int, reason: str) -> None:
    if switch := switches.get(identity):
        switch.leave(reason)


@functools.cache
def _patch_base_class() -> None:
    base: Any = Optimizer
    base.state_dict = _saving_as_torch(base.state_dict)
    base.load_state_dict = _loading_exactly(base.load_state_dict)
    base.__getstate__ = _pickling_as_torch(base.__getstate__)
    base.explain = _OfSwitched("explain", lambda switch: switch.explain)
    base.compiled = _OfSwitched("compiled", lambda switch: switch.is_compiled())
    before_converting.append(_let_go)


def _let_go(optimizer: Optimizer) -> None:
    if switch := switches.get(id(optimizer)):
        switch.give_state_to_torch()
        switch.delegate = None


def _saving_as_torch(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    @private.untraced
    @functools.wraps(state_dict)
    def save(self: Optimizer) -> Any:
        switch = switches.get(id(self))
        if switch is None or (delegate := switch.delegate) is None:
            return state_dict(self)

        def convert(_: Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = portable.saved_state(
                delegate, saved["state"], switch.changes_numbers()
            )

        # Ahead of the script's own hooks.
        with self.register_state_dict_post_hook(convert, prepend=True):
            return state_dict(self)

    return save


def _loading_exactly(load_state_dict: Callable[..., None]) -> Callable[..., None]:
    @private.untraced
    @functools.wraps(load_state_dict)
    def load(self: Optimizer, state_dict: dict[str, Any]) -> None:
        if (switch := switches.get(id(self))) is None:
            return load_state_dict(self, state_dict)
        # As the script's own hooks leave it.
        saved: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, given: saved.update(given)),
            self.register_load_state_dict_post_hook(lambda _: switch.load(saved), prepend=True),
        ):
            load_state_dict(self, state_dict)

    return load


def _pickling_as_torch(getstate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getstate)
    def members(self: Optimizer) -> Any:
        found, switch = getstate(self), switches.get(id(self))
        if switch is None or switch.delegate is None:
            return found
        entries = portable.steppable_entries(switch.delegate, switch.changes_numbers())
        if all(entry is self.state[param] for param, entry in entries.items()):
            return found
        return {**found, "state": defaultdict(dict, {**self.state, **entries})}

    return members


class _OfSwitched:
    """An attribute that only switched optimizers have. One that the script sets prevails."""

    def __init__(self, name: str, get: Callable[[Any], Any]) -> None:
        self._name, self._get = name, get

    def __get__(self, optimizer: object, cls: type) -> Any:
        if (switch := switches.get(id(optimizer))) is not None:
            return self._get(switch)
        # A subclass may have it from a base that comes after torch's.
        for base in cls.__mro__[cls.__mro__.index(Optimizer) + 1 :]:
            if self._name in vars(base):
                return getattr(super(Optimizer, optimizer or cls), self._name)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {self._name!r}")
