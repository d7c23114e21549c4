"""Takes each step of torch's optimizers in the mode whose turn it is."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch.optim import Optimizer

from compiled_optim.core.base import Closure, evaluate
from compiled_optim.integrations.switch.enabling import turn_on
from compiled_optim.integrations.switch.methods import adopt
from compiled_optim.integrations.switch.payback import PAYBACK_STEPS
from compiled_optim.integrations.switch.status import is_on, options_in_force, profiler
from compiled_optim.integrations.switch.switched import Switch, switches, unregister
from compiled_optim.kernels.build_queue import build_queue

from .checking import ReferenceStep
from .measurements import OptimizerStats
from .monitor import Monitor
from .turns import Mode

# Which of our steps are checked against torch's. The early ones may have a learning rate of 0.
_CHECKED_STEPS = (0, 1, 16, 128)


class Trial:
    """While it runs, the switch hands it every step of every switched optimizer."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._turns = monitor.turns
        # The time to build our buffers and kernels, which a run pays once.
        self.startup_seconds = 0.0
        # The same for further optimizers of a kind, which a longer run would go on paying.
        self._rebuilding_seconds = 0.0
        # How many optimizers have stepped, and how many of them in a switched turn.
        self._seen_count = 0
        self._tried_count = 0
        self._have_been_tried: WeakSet[Switch] = WeakSet()
        self._last_modes: WeakKeyDictionary[Switch, Mode] = WeakKeyDictionary()
        # Whether our step keeps the state in another form than torch's, once that is known.
        self._has_own_form: WeakKeyDictionary[Switch, bool] = WeakKeyDictionary()
        # The one optimizer of each kind whose steps are checked.
        self._checked: WeakValueDictionary[OptimizerStats, Switch] = WeakValueDictionary()

    @property
    def rebuilding_seconds(self) -> float:
        """Scaled up to include the optimizers that were deleted before a switched turn came."""
        return self._rebuilding_seconds * self._seen_count / max(self._tried_count, 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turn the switch on. Afterwards, only what the script's own `enable` switched stays so."""
        already_switched = WeakSet(switches.values())
        # The optimizers that were built, without the switch, before profiling began.
        adopted: WeakSet[Switch] = WeakSet()

        def adopt_if_older(optimizer: Optimizer) -> None:
            if id(optimizer) not in switches:
                adopt(optimizer, options_in_force(), is_copy=True)
                if switch := switches.get(id(optimizer)):
                    adopted.add(switch)

        self._monitor.on_new_optimizer = adopt_if_older
        profiler.take_step = self.step
        profiler.is_suspended = True
        try:
            with turn_on({}):
                yield
        finally:
            profiler.take_step = None
            profiler.is_suspended = False
            for switch in list(switches.values()):
                optimizer = switch.optimizer
                if optimizer is None:
                    continue
                is_scripts_own = switch not in adopted and (is_on() or switch in already_switched)
                if not (is_scripts_own or switch.is_pinned):
                    unregister(optimizer)
                if self._last_modes.get(switch) is Mode.FUSED:
                    _move_step_counts(optimizer, is_fused=False)

    def step(self, switch: Switch, owner: type, torch_step: Any, closure: Closure | None) -> Any:
        """Take one step. `torch_step` is the body of the `step` that the class `owner` defines."""
        optimizer = switch.optimizer
        mode = self._turns.mode
        stats = self._monitor.stats_of(optimizer)
        if _must_stay_switched(switch):
            mode = Mode.SWITCHED
        elif mode is Mode.FUSED and (switch.refusal or not stats.can_be_fused):
            mode = Mode.PLAIN
        self._change_mode(switch, mode)
        if mode is Mode.SWITCHED:
            loss = evaluate(closure)
            self._step_switched(switch, owner, torch_step, stats)
            return loss
        switch.count_torch_step()
        if mode is not Mode.FUSED:
            return torch_step(optimizer, closure)
        loss = evaluate(closure)
        with _fused(optimizer):
            torch_step(optimizer)
        return loss

    def _change_mode(self, switch: Switch, mode: Mode) -> None:
        """Give the state the form that it would have if the whole run were in this mode."""
        if switch not in self._last_modes:
            self._seen_count += 1
        if mode is Mode.SWITCHED and switch not in self._have_been_tried:
            self._have_been_tried.add(switch)
            self._tried_count += 1
        last = self._last_modes.get(switch, mode)
        self._last_modes[switch] = mode
        if last is mode:
            return
        with self._monitor.untimed():
            is_on_cpu = _is_on_cpu(switch.optimizer)
            if last is Mode.SWITCHED and switch.own_steps and self._has_own_form.get(switch, True):
                self._has_own_form[switch] = switch.give_state_to_torch()
            if mode is not Mode.SWITCHED and not is_on_cpu:
                _move_step_counts(switch.optimizer, is_fused=mode is Mode.FUSED)
            # Our step takes a while to follow such edits.
            if self._has_own_form.get(switch, False) or not is_on_cpu:
                self._turns.disturb()

    def _step_switched(
        self, switch: Switch, owner: type, torch_step: Any, stats: OptimizerStats
    ) -> None:
        is_first = not switch.own_steps
        began = self._monitor.clock()
        if not switch.takes_step(owner):
            torch_step(switch.optimizer)
            return
        reference = None
        if not stats.has_started:
            self._checked[stats] = switch
        if self._checked.get(stats) is switch and switch.own_steps in _CHECKED_STEPS:
            reference = self._take_reference_step(switch, torch_step, stats)
        if not switch.step():
            torch_step(switch.optimizer)
            return
        if is_first:
            self._count_as_building(switch, stats, self._monitor.clock() - began)
        if reference is not None:
            with self._monitor.untimed():
                stats.same_step = reference.agrees() and stats.same_step is not False
                stats.rounds_at_random = switch.rounds_at_random()
                build_queue.wait()  # a build would take a core from the script

    def _take_reference_step(
        self, switch: Switch, torch_step: Any, stats: OptimizerStats
    ) -> ReferenceStep | None:
        if _must_stay_switched(switch):
            return None
        self._turns.disturb()
        # If torch's step refuses something, the script's next plain step will raise that error.
        with self._monitor.untimed(), suppress(Exception):
            switch.give_state_to_torch()
            assert switch.delegate is not None
            reference = ReferenceStep(switch.optimizer, switch.delegate.torch_class, torch_step)
            if not switch.own_steps and reference.can_be_fused():
                stats.can_be_fused = True
                self._turns.join(Mode.FUSED)
            return reference
        return None

    def _count_as_building(self, switch: Switch, stats: OptimizerStats, seconds: float) -> None:
        self._monitor.exclude(seconds)
        if stats.has_started and switch.steps <= PAYBACK_STEPS and not self._turns.is_warming_up:
            self._rebuilding_seconds += seconds
        else:
            self.startup_seconds += seconds
        stats.has_started = True


def _must_stay_switched(switch: Switch) -> bool:
    """State that a graph uses, or whose form the script has chosen, cannot go back and forth."""
    return switch.is_pinned or "state_bits" in switch.options or "precision" in switch.options


@contextmanager
def _fused(optimizer: Optimizer) -> Iterator[None]:
    groups = optimizer.param_groups
    before = [group["fused"] for group in groups]
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group, value in zip(groups, before, strict=True):
            group["fused"] = value


def _is_on_cpu(optimizer: Optimizer) -> bool:
    return all(param.is_cpu for group in optimizer.param_groups for param in group["params"][:1])


def _move_step_counts(optimizer: Optimizer, is_fused: bool) -> None:
    """torch's fused step needs the counts on the device. Its other steps need them on the CPU."""
    for group in optimizer.param_groups:
        if "fused" in group and not (group["fused"] or group.get("capturable")):
            for param in filter(optimizer.state.get, group["params"]):
                if torch.is_tensor(count := optimizer.state[param].get("step")):
                    optimizer.state[param]["step"] = count.to(param.device if is_fused else "cpu")
