"""Decides, for each optimizer that was built under `enable`, who takes its steps.

The optimizer stays torch's object, so what we know about it is kept beside it, in a `Switch`.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim._torch import cuda, patching, private
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.integrations import gradients
from compiled_optim.integrations.equivalents import EQUIVALENTS, torch_class_of
from compiled_optim.integrations.parameters import params_of

from . import notices, payback, portable
from .delegate import Delegate, keep_as_spare, make_delegate
from .payback import PAYBACK_STEPS
from .status import is_on

# The errors with which our optimizers refuse their input. They raise them before writing anything.
_REFUSALS = (TypeError, ValueError, NotImplementedError, KeyError)
_DEVICE_TYPES = {"cpu", "cuda"}
_16_BIT_DTYPES = {torch.bfloat16, torch.float16}
# Replacing the parameters or the state makes us rebuild our tables. A script may do that a few
# times, and then once in so many steps. Beyond that, torch's step is faster.
_FREE_REPLACEMENTS = 8
_STEPS_PER_REPLACEMENT = 20

# The keys are the optimizers' ids, since a subclass may have made them unhashable.
switches: dict[int, "Switch"] = {}


def pinned_delegate(optimizer: object) -> RuleOptimizer | None:
    """Return the delegate of a switched optimizer, or None for any other optimizer.

    The delegate is pinned: it takes all further steps, also those in a CUDA graph. It refers to
    `optimizer` only weakly.
    """
    switch = switches.get(id(optimizer))
    if switch is None or (delegate := switch.ensure_delegate()) is None:
        return None
    switch.is_pinned = True
    return delegate


def register(optimizer: Optimizer, options: dict[str, Any]) -> "Switch | None":
    """Make the `Switch` of a new optimizer, or return None if its class cannot be switched."""
    cls = type(optimizer)
    if isinstance(optimizer, BaseOptimizer) or cls is Optimizer:
        return None
    if torch_class_of(cls) is None:
        notices.not_switched(cls, "there is no equivalent")
        return None
    switch = Switch(optimizer, options)
    switches[id(optimizer)] = switch
    return switch


def unregister(optimizer: Optimizer) -> None:
    """Make a switched optimizer an ordinary one again."""
    switches[id(optimizer)].give_state_to_torch()
    del switches[id(optimizer)]


def _forget(identity: int, _: object) -> None:
    """Called when a switched optimizer is deleted."""
    switch = switches.pop(identity, None)
    if switch and switch.delegate and switch.is_on_probation and not switch.is_pinned and is_on():
        keep_as_spare(switch.delegate)


class Switch:
    """Whether one optimizer of torch's takes our step, and the delegate that takes it."""

    def __init__(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer, partial(_forget, id(optimizer)))
        self.options = options
        self.delegate: Delegate | None = None
        # Why all further steps are left to torch. None while they may be ours.
        self.refusal: str | None = None
        # Whether one of our graphs depends on the delegate.
        self.is_pinned = False
        # All steps until a refusal, and those of them that were ours.
        self.steps = 0
        self.own_steps = 0
        # The arguments of the last `_check_class`, and the class of torch.optim that it found.
        self._checked_class: tuple[object, ...] = ()
        self._torch_class: Any = None
        # See payback.py. An optimizer that is denied trust is on probation until it has lasted.
        self._has_asked_for_trust = False
        self._trusted_kind: object = None
        self.is_on_probation = False

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def order_kernels(self) -> None:
        """Start building kernels, so that this overlaps whatever comes before the first step."""
        is_subclass = type(self.optimizer) not in EQUIVALENTS
        if is_subclass or not self._deserves_delegate() or self.is_on_probation:
            return
        if delegate := self.ensure_delegate():
            delegate._anticipate()

    def ensure_delegate(self) -> Delegate | None:
        """Return the delegate, making it if need be, or None if the steps have to be torch's."""
        optimizer = self.optimizer
        # A script may assign another class or `_init_group` at any time.
        current = (type(optimizer), patching.group_initialiser(optimizer))
        if self._checked_class != current:
            self._checked_class = current
            self._check_class(*current)
        if self.delegate is None and self.refusal is None:
            try:
                self.delegate = make_delegate(optimizer, self._torch_class, self.options)
            except _REFUSALS as refusal:
                self.leave_to_torch(refusal)
        return self.delegate

    def takes_step(self, owner: type) -> bool:
        """Count a call of the `step` that the class `owner` defines. Return whether it is ours."""
        if self.refusal is not None:
            return False
        self.steps += 1
        if not self.is_pinned and (private.tracing_mode() or cuda.is_any_capturing()):
            self.leave_to_torch("the script captures or traces its step")
        if self.delegate is None and not self._deserves_delegate():
            return False
        if self.ensure_delegate() is None:
            return False
        if not issubclass(self._torch_class, owner):
            self.leave_to_torch(f"it takes the step of {notices.public_name(owner)}")
        return self.delegate is not None

    def count_torch_step(self) -> None:
        """Count a step that the profiler has given to torch without asking `takes_step`."""
        self.steps += 1

    def step(self) -> bool:
        """Take the step, or return False with nothing written and the state in torch's form."""
        delegate = self.delegate
        if delegate is None:  # the closure has made us leave the steps to torch
            return False
        try:
            if not self.own_steps:
                self._check_devices()
            is_scaled = self._prepare_for_scaler(delegate)
            delegate._update()
        except Exception as error:
            # torch refuses unsuitable tensors with a plain RuntimeError, in our first step. A
            # failure to compile has a cause, and is raised only if the user has asked to compile.
            is_unsuitable = type(error) is RuntimeError and not (self.own_steps or error.__cause__)
            if self.is_pinned or not (is_unsuitable or isinstance(error, _REFUSALS)):
                raise
            self.leave_to_torch(error)
            return False
        if is_scaled:
            # torch's fused step unscales the gradients in place, and a script may read them.
            gradients.divide_unless_skipped(
                self._params(), delegate.grad_scale, delegate.found_inf, self.options.get("compile")
            )
        self._count_step(delegate)
        return True

    def explain(self) -> str:
        """Say which tensors run flat, in place or eagerly, and why. This may build the buffers."""
        if (delegate := self.ensure_delegate()) is not None:
            try:
                return delegate.explain()
            except _REFUSALS as refusal:
                self.leave_to_torch(refusal)
        return f"{type(self.optimizer).__name__} takes torch's step: {self.refusal}"

    def is_compiled(self) -> bool:
        """Whether steps run our kernels. Asking gives an optimizer on probation its delegate."""
        delegate = self.ensure_delegate()
        return delegate is not None and delegate.compiled

    def leave_to_torch(self, reason: object) -> None:
        """Leave all further steps to torch."""
        if self.refusal is None:
            self.give_state_to_torch()
            self.refusal = str(reason)
            self.delegate = None
            self.is_pinned = False
            notices.not_switched(type(self.optimizer), reason)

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
            entries = portable.entries_for_torch_step(self.delegate, self.differs_from_torch())
        changed = [param for param in entries if entries[param] is not optimizer.state[param]]
        for param in changed:
            optimizer.state[param].clear()
            optimizer.state[param].update(entries[param])
        return bool(changed)

    def drop_delegate(self) -> None:
        self.give_state_to_torch()
        self.delegate = None

    def load(self, saved: dict[str, Any]) -> None:
        """After torch's load of `saved`, restore the digits that its casts have lost."""
        is_lossy = self.differs_from_torch() or portable.needs_our_load(saved["state"])
        if is_lossy and saved["state"] and (delegate := self.ensure_delegate()):
            # torch has accepted the checkpoint, so any fault in it is for the next step to report.
            with suppress(*_REFUSALS):
                portable.load(delegate, saved)

    def differs_from_torch(self) -> bool:
        """Whether the options make our step give other results than torch's, beyond rounding."""
        if "state_bits" in self.options:
            return True
        return self.options.get("precision") != "native" and self._has_16_bit_weights()

    def rounds_at_random(self) -> bool:
        is_stochastic = self.options.get("precision") in (None, "stochastic")
        return is_stochastic and self._has_16_bit_weights()

    def _params(self) -> list[Any]:
        return params_of(self.optimizer)

    def _has_16_bit_weights(self) -> bool:
        return any(
            param.dtype in _16_BIT_DTYPES and param.requires_grad for param in self._params()
        )

    def _deserves_delegate(self) -> bool:
        """Whether the delegate is worth building now."""
        if self._has_asked_for_trust:
            return self.steps > PAYBACK_STEPS
        # A request before the first step is repeated at that step.
        self._has_asked_for_trust = self.steps > 0
        kind = (type(self.optimizer), len(self._params()))
        if payback.ask_for_trust(kind):
            self._trusted_kind = kind
            return True
        self.is_on_probation = True
        return self.options.get("compile") is True or self.differs_from_torch()

    def _check_class(self, cls: type, initialiser: object) -> None:
        torch_class = torch_class_of(cls)
        if issubclass(cls, BaseOptimizer):  # `convert` has changed its class
            self.refusal = "it has been converted"
        elif torch_class is None or (self.delegate and torch_class is not self._torch_class):
            self.leave_to_torch("its class has changed")
        elif not patching.is_torchs(initialiser):
            self.leave_to_torch("the script has its own _init_group, which only torch's step calls")
        self._torch_class = torch_class

    def _check_devices(self) -> None:
        """This waits for the first step, because a script may move its weights until then."""
        devices = {param.device.type for param in self._params()}
        if devices and not devices & _DEVICE_TYPES:
            raise ValueError(f"there are no kernels for {', '.join(sorted(devices))}")

    def _prepare_for_scaler(self, delegate: Delegate) -> bool:
        """Get ready for a step that GradScaler takes. Return whether the gradients are scaled."""
        optimizer = delegate.served
        scale = vars(optimizer).get("grad_scale")
        found_inf = vars(optimizer).get("found_inf")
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
            cls = type(delegate.served)
            notices.switched(cls, self._torch_class, self.options, self.rounds_at_random())
            self._leave_if_eager_is_slower(delegate)
        elif self.own_steps == PAYBACK_STEPS:
            self.is_on_probation = False
            payback.repay(self._trusted_kind)
        allowed = _FREE_REPLACEMENTS + self.own_steps // _STEPS_PER_REPLACEMENT
        if delegate.replacements > allowed and not (self.is_pinned or self.differs_from_torch()):
            self.leave_to_torch("its parameters or its state keep being replaced")

    def _leave_if_eager_is_slower(self, delegate: Delegate) -> None:
        """Without kernels we keep up with torch's loop over tensors, but not with its kernels."""
        if not delegate.has_no_kernels() or self.is_pinned or self.differs_from_torch():
            return
        is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
        if is_fused or any(param.is_cuda for param in self._params()):
            self.leave_to_torch(
                "there are no kernels, and torch's step is faster than ours without them"
            )
