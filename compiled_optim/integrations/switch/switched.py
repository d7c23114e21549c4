"""Decides, for each optimizer that was built under `enable`, who takes its steps.

The optimizer stays torch's object. What we know of it lies beside it, in a `Switch`.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim._torch import cuda, patching, private
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.integrations.convert import EQUIVALENTS

from . import gradients, notices, portable
from .delegate import Delegate, keep_as_spare, make_delegate
from .enabling import is_on, status
from .functions import params_of

# How an optimizer refuses, which it does before anything is written.
_REFUSALS = (TypeError, ValueError, NotImplementedError, KeyError)
_DEVICES = {"cpu", "cuda"}
_NARROW = {torch.bfloat16, torch.float16}
# So many steps repay the building of our buffers and tables. All of this is counted and none of it
# timed, so that runs repeat exactly.
PAYBACK_STEPS = 100
# So many optimizers of a kind get our step on trust. While none of them has repaid that, further
# ones take torch's until they have shown that they last.
_ON_TRUST = 4
# New parameters, or a load, cost a build too. So many are free, then one in so many steps.
_FREE_REPLACEMENTS, _STEPS_PER_REPLACEMENT = 8, 20

# By the id of the optimizer, whose class may have made it unhashable.
switches: dict[int, "Switch"] = {}


def ours(optimizer: object) -> RuleOptimizer | None:
    """The optimizer of our class that takes the steps of a switched one, or None for any other.

    From now on it takes them all, also in a CUDA graph. It holds `optimizer` only weakly.
    """
    switch = switches.get(id(optimizer))
    if switch is None or (delegate := switch.start()) is None:
        return None
    switch.is_pinned = True
    return delegate


def stock_class(cls: type) -> Any:
    """The class of torch.optim that `cls` is or derives from, if we have its equivalent."""
    return next((base for base in cls.__mro__ if base in EQUIVALENTS), None)


def register(optimizer: Optimizer, options: dict[str, Any]) -> "Switch | None":
    """Note a new optimizer of any class, or say why its step cannot be ours."""
    cls = type(optimizer)
    if isinstance(optimizer, BaseOptimizer) or cls is Optimizer:
        return None
    if stock_class(cls) is None:
        notices.stays(cls, "there is no equivalent")
        return None
    switch = switches[id(optimizer)] = Switch(optimizer, options)
    return switch


def _forget(identity: int, _: object) -> None:
    switch = switches.pop(identity, None)
    if switch and switch.delegate and switch.is_one_of_many and not switch.is_pinned and is_on():
        keep_as_spare(switch.delegate)


class Switch:
    def __init__(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer, partial(_forget, id(optimizer)))
        self.options = options
        self.delegate: Delegate | None = None
        # Why its steps are torch's for good.
        self.refusal: str | None = None
        # Whether graphs of ours depend on the delegate.
        self.is_pinned = False
        self.steps = self.own_steps = 0
        # What `_look_at_class` has last seen, and the class whose step it then found.
        self._seen: tuple[object, ...] = ()
        self._torchs: Any = None
        self._has_asked_for_trust = False
        # Whether it came after those that got our step on trust, and has not yet lasted.
        self.is_one_of_many = False
        # Its kind, while it counts among those that have not repaid their building.
        self._debt: object = None

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def anticipate(self) -> None:
        """Start building kernels, so that this overlaps whatever comes before the first step."""
        is_plain = type(self.optimizer) in EQUIVALENTS
        if is_plain and self._is_due() and not self.is_one_of_many and (delegate := self.start()):
            delegate._anticipate()

    def start(self) -> Delegate | None:
        """The delegate, which is made now if need be. None if the steps have to be torch's."""
        optimizer = self.optimizer
        if self._seen != (seen := (type(optimizer), patching.group_initialiser(optimizer))):
            self._seen = seen
            self._look_at_class(*seen)
        if self.delegate is None and self.refusal is None:
            try:
                self.delegate = make_delegate(optimizer, self._torchs, self.options)
            except _REFUSALS as refusal:
                self.leave(refusal)
        return self.delegate

    def takes_step(self, owner: type) -> bool:
        """Whether to take this call of the step that the class `owner` defines."""
        if self.refusal is not None:
            return False
        self.steps += 1
        if not self.is_pinned and (private.tracing_mode() or cuda.is_any_capturing()):
            self.leave("the script captures or traces its step")
        if (self.delegate is None and not self._is_due()) or self.start() is None:
            return False
        if not issubclass(self._torchs, owner):
            self.leave(f"it takes the step of {notices.public_name(owner)}")
        return self.delegate is not None

    def step(self) -> bool:
        """Take the step, or return False with nothing written and the state in torch's form."""
        delegate = self.delegate
        if delegate is None:  # a closure has ended it
            return False
        try:
            if not self.own_steps:
                self._check_devices()
            is_scaled = self._follow_scaler(delegate)
            delegate._update()
        except Exception as error:
            # A failure to compile has a cause, and is raised only where the user asked for that.
            is_unfit = type(error) is RuntimeError and not (self.own_steps or error.__cause__)
            if self.is_pinned or not (is_unfit or isinstance(error, _REFUSALS)):
                raise
            self.leave(error)
            return False
        if is_scaled:  # torch's fused step leaves the gradients unscaled
            scaling = delegate.grad_scale, delegate.found_inf
            gradients.divide_unless(self._params(), *scaling, self.options.get("compile"))
        self._count_step(delegate)
        return True

    def explain(self) -> str:
        """Say which tensors run flat, in place or eagerly, and why. This may build the buffers."""
        if (delegate := self.start()) is not None:
            try:
                return delegate.explain()
            except _REFUSALS as refusal:
                self.leave(refusal)
        return f"{type(self.optimizer).__name__} takes torch's step: {self.refusal}"

    def is_compiled(self) -> bool:
        """Whether steps run our kernels. For one that is waiting its turn, asking ends the wait."""
        return (delegate := self.start()) is not None and delegate.compiled

    def leave(self, reason: object) -> None:
        """Leave all further steps to torch."""
        if self.refusal is None:
            self.give_state_to_torch()
            self.refusal, self.delegate, self.is_pinned = str(reason), None, False
            notices.stays(type(self.optimizer), reason)

    def give_state_to_torch(self) -> bool:
        """Give the state the form that torch's step keeps. Return whether it had another."""
        optimizer = self.optimizer
        if self.delegate is None or not optimizer.state:
            return False
        with ExitStack() as stack:
            # A conversion that was captured would be repeated by every replay.
            for device in {param.device for param in self._params()}:
                stack.enter_context(cuda.outside_capture(device))
            stack.enter_context(private.without_modes())
            entries = portable.steppable_entries(self.delegate, self.changes_numbers())
        changed = [param for param in entries if entries[param] is not optimizer.state[param]]
        for param in changed:
            optimizer.state[param].clear()
            optimizer.state[param].update(entries[param])
        return bool(changed)

    def load(self, saved: dict[str, Any]) -> None:
        """After torch's load of `saved`, bring back what that has cast away."""
        is_lossy = self.changes_numbers() or portable.needs_our_load(saved["state"])
        if is_lossy and saved["state"] and (delegate := self.start()):
            # torch has accepted it. What is wrong with it, a step will find.
            with suppress(*_REFUSALS):
                portable.load(delegate, saved)

    def changes_numbers(self) -> bool:
        """Whether torch's step would do something else than what was asked for."""
        if "state_bits" in self.options:
            return True
        return self.options.get("precision") != "native" and self._has_narrow_weights()

    def rounds_at_random(self) -> bool:
        return self.options.get("precision") in (None, "stochastic") and self._has_narrow_weights()

    def _params(self) -> list[Any]:
        return params_of(self.optimizer)

    def _has_narrow_weights(self) -> bool:
        return any(param.dtype in _NARROW and param.requires_grad for param in self._params())

    def _is_due(self) -> bool:
        """Whether the delegate is worth building now."""
        if self._has_asked_for_trust:
            return self.steps > PAYBACK_STEPS
        self._has_asked_for_trust = self.steps > 0
        kind = (type(self.optimizer), len(self._params()))
        if status.unrepaid[kind] < _ON_TRUST:
            status.unrepaid[kind] += 1
            self._debt = kind
            return True
        self.is_one_of_many = True
        return self.options.get("compile") is True or self.changes_numbers()

    def _look_at_class(self, cls: type, initialiser: object) -> None:
        torchs = stock_class(cls)
        if issubclass(cls, BaseOptimizer):  # `convert` has been here
            self.refusal = "it has been converted"
        elif torchs is None or (self.delegate and torchs is not self._torchs):
            self.leave("its class has changed")
        elif not patching.is_torchs(initialiser):
            self.leave("the script has its own _init_group, which only torch's step calls")
        self._torchs = torchs

    def _check_devices(self) -> None:
        """Only at the first step is it known where the weights are."""
        devices = {param.device.type for param in self._params()}
        if devices and not devices & _DEVICES:
            raise ValueError(f"there are no kernels for {', '.join(sorted(devices))}")

    def _follow_scaler(self, delegate: Delegate) -> bool:
        """Get ready for a step that GradScaler takes. Return whether the gradients are scaled."""
        optimizer = delegate.script
        scale, found_inf = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
        # Only a class that can be fused reads these attributes.
        if (scale is None and found_inf is None) or "fused" not in delegate.defaults:
            return False
        if not all(group["fused"] for group in optimizer.param_groups):
            raise ValueError("it has a grad_scale or found_inf, and is not fused")
        if not delegate.fused_unscale:
            delegate.fused_unscale = True
        return scale is not None

    def _count_step(self, delegate: Delegate) -> None:
        self.own_steps += 1
        if self.own_steps == 1:
            is_random = self.rounds_at_random()
            notices.switched(type(delegate.script), self._torchs, self.options, is_random)
            self._leave_if_eager_is_slower(delegate)
        elif self.own_steps == PAYBACK_STEPS:
            self.is_one_of_many = False
            status.unrepaid -= Counter([self._debt])
        allowed = _FREE_REPLACEMENTS + self.own_steps // _STEPS_PER_REPLACEMENT
        if delegate.replacements > allowed and not (self.is_pinned or self.changes_numbers()):
            self.leave("its parameters or its state keep being replaced")

    def _leave_if_eager_is_slower(self, delegate: Delegate) -> None:
        """Without kernels we keep up with torch's loop over tensors, but not with its kernels."""
        if not delegate.has_no_kernels() or self.is_pinned or self.changes_numbers():
            return
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        if is_fused or any(param.is_cuda for param in self._params()):
            self.leave("there are no kernels, and torch's step is faster than ours without them")
