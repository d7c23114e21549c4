"""Takes each step of torch's optimizers in the way whose turn it is."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch.optim import Optimizer

from compiled_optim.core.base import Closure, evaluate
from compiled_optim.integrations.switch import notices
from compiled_optim.integrations.switch.enabling import is_on, options_in_force, status, turned_on
from compiled_optim.integrations.switch.methods import adopt
from compiled_optim.integrations.switch.switched import PAYBACK_STEPS, Switch, switches
from compiled_optim.kernels.build_queue import build_queue

from .checking import Rehearsal
from .record import Row
from .recorder import Recorder
from .turns import Way

# Those of our steps that are checked. Early ones may be at a rate of 0.
_CHECKED = (0, 1, 16, 128)


class Trial:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._turns = recorder, recorder.turns
        # What our buffers and kernels take to build: once in a run, and for each further optimizer.
        self.startup_seconds = self._rebuilding_seconds = 0.0
        # How many optimizers have stepped, and how many of them in a switched turn.
        self._met = self._tried = 0
        self._have_been_tried: WeakSet[Switch] = WeakSet()
        self._last_ways: WeakKeyDictionary[Switch, Way] = WeakKeyDictionary()
        # Whether our step keeps the state in another form than torch's, once that is known.
        self._has_own_form: WeakKeyDictionary[Switch, bool] = WeakKeyDictionary()
        # The one optimizer of each row whose steps are checked.
        self._checked: WeakValueDictionary[Row, Switch] = WeakValueDictionary()

    @property
    def rebuilding_seconds(self) -> float:
        """Also for the optimizers that were gone before the next switched turn."""
        return self._rebuilding_seconds * self._met / max(self._tried, 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards, only what the script's own `enable` has switched stays so."""
        earlier, adopted = WeakSet(switches.values()), WeakSet[Switch]()

        def adopt_if_older(optimizer: Optimizer) -> None:
            if id(optimizer) not in switches:
                adopt(optimizer, options_in_force(), is_copy=True)
                adopted.update(filter(None, [switches.get(id(optimizer))]))

        self._recorder.on_new_optimizer = adopt_if_older
        status.trial, status.is_resting, notices.is_quiet = self.step, True, True
        try:
            with turned_on({}):
                yield
        finally:
            status.trial, status.is_resting, notices.is_quiet = None, False, False
            for key, switch in [*switches.items()]:
                optimizer = switch.optimizer
                is_ours_to_end = switch in adopted or not (is_on() or switch in earlier)
                if optimizer is not None and is_ours_to_end and not switch.is_pinned:
                    switch.give_state_to_torch()
                    del switches[key]
                if optimizer is not None and self._last_ways.get(switch) is Way.FUSED:
                    _place_counts(optimizer, is_fused=False)

    def step(self, switch: Switch, owner: type, torchs: Any, closure: Closure | None) -> Any:
        optimizer, way = switch.optimizer, self._turns.way
        row = self._recorder.row_of(optimizer)
        # State in a form that the script has asked for cannot go back and forth.
        if switch.is_pinned or switch.options.keys() & {"state_bits", "precision"}:
            way = Way.SWITCHED
        elif way is Way.FUSED and (switch.refusal or not row.can_be_fused):
            way = Way.PLAIN
        self._change_over(switch, way)
        if way is Way.SWITCHED:
            loss = evaluate(closure)
            self._step_switched(switch, owner, torchs, row)
            return loss
        switch.steps += 1
        if way is not Way.FUSED:
            return torchs(optimizer, closure)
        loss = evaluate(closure)
        with _fused(optimizer):
            torchs(optimizer)
        return loss

    def _change_over(self, switch: Switch, way: Way) -> None:
        """Give the state the form that it would have in a run that went this way throughout."""
        self._met += switch not in self._last_ways
        if way is Way.SWITCHED and switch not in self._have_been_tried:
            self._have_been_tried.add(switch)
            self._tried += 1
        last, self._last_ways[switch] = self._last_ways.get(switch, way), way
        if last is way:
            return
        with self._recorder.aside():
            is_on_cpu = _is_on_cpu(switch.optimizer)
            if last is Way.SWITCHED and switch.own_steps and self._has_own_form.get(switch, True):
                self._has_own_form[switch] = switch.give_state_to_torch()
            if way is not Way.SWITCHED and not is_on_cpu:
                _place_counts(switch.optimizer, is_fused=way is Way.FUSED)
            # Our step takes a while to follow such edits.
            self._turns.is_disturbed |= self._has_own_form.get(switch, False) or not is_on_cpu

    def _step_switched(self, switch: Switch, owner: type, torchs: Any, row: Row) -> None:
        is_first, began = not switch.own_steps, self._recorder.clock()
        if not switch.takes_step(owner):
            torchs(switch.optimizer)
            return
        rehearsal = None
        if not row.has_started:
            self._checked[row] = switch
        if self._checked.get(row) is switch and switch.own_steps in _CHECKED:
            rehearsal = self._rehearse(switch, torchs, row)
        if not switch.step():
            torchs(switch.optimizer)
            return
        if is_first:
            self._set_building_aside(switch, row, self._recorder.clock() - began)
        if rehearsal is not None:
            with self._recorder.aside():
                row.same_step = rehearsal.agrees() and row.same_step is not False
                row.rounds_at_random = switch.rounds_at_random()
                build_queue.wait()  # a build would take a core from the script

    def _rehearse(self, switch: Switch, torchs: Any, row: Row) -> Rehearsal | None:
        if switch.options.keys() & {"state_bits", "precision"} or switch.is_pinned:
            return None
        self._turns.is_disturbed = True
        # Whatever torch's step would refuse, the script's next plain one will say.
        with self._recorder.aside(), suppress(Exception):
            switch.give_state_to_torch()
            assert switch.delegate is not None
            rehearsal = Rehearsal(switch.optimizer, switch.delegate.torchs, torchs)
            if not switch.own_steps and rehearsal.can_be_fused():
                row.can_be_fused = True
                self._turns.join(Way.FUSED)
            return rehearsal
        return None

    def _set_building_aside(self, switch: Switch, row: Row, seconds: float) -> None:
        self._recorder.leave_out(seconds)
        if row.has_started and switch.steps <= PAYBACK_STEPS and not self._turns.is_warming_up:
            self._rebuilding_seconds += seconds
        else:
            self.startup_seconds += seconds
        row.has_started = True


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


def _place_counts(optimizer: Optimizer, is_fused: bool) -> None:
    """torch's fused step needs its counts on the device, and its others would wait for them."""
    for group in optimizer.param_groups:
        if "fused" in group and not (group["fused"] or group.get("capturable")):
            for param in filter(optimizer.state.get, group["params"]):
                if torch.is_tensor(count := optimizer.state[param].get("step")):
                    optimizer.state[param]["step"] = count.to(param.device if is_fused else "cpu")
