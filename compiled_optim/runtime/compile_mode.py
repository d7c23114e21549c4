"""Decides, from the `compile` keyword, whether and when an optimizer's steps run kernels."""

import os
import warnings
from collections.abc import Collection
from typing import Literal

from ..backends import kernels
from ..backends.kernels import Need
from ..backends.orders import CompileError, orders
from . import native
from .ranks import Agreement

Compile = bool | Literal["background"] | None
_BUILDING = "its kernels are being built"
_warned: set[str] = set()


def resolve(compile: Compile) -> Compile:
    """True and False are firm; None and "background" compile if they can."""
    if compile is not None:
        if not isinstance(compile, bool) and compile != "background":
            raise TypeError(f'compile must be True, False, "background" or None, not {compile!r}')
        return compile
    text = os.environ.get("COMPILED_OPTIM_COMPILE", "").strip()
    meanings: dict[str, Compile] = {"": None, "0": False, "1": True, "background": "background"}
    if text not in meanings:
        raise ValueError(f"COMPILED_OPTIM_COMPILE must be 0, 1 or background, not {text!r}")
    return meanings[text]


class Mode:
    def __init__(self, compile: Compile, label: str) -> None:
        self.setting, self.label = resolve(compile), label
        reasons: dict[Compile, str] = {False: "compile is off", "background": _BUILDING}
        self.eager_reason = reasons.get(self.setting)
        self._needs: Collection[Need] = ()
        self._keys: list[str] = []
        self._ranks = Agreement(label)
        self._agreed: set[Need] = set()

    @property
    def is_building(self) -> bool:
        return self.eager_reason == _BUILDING

    @property
    def wants_kernels(self) -> bool:
        return self.eager_reason in (None, _BUILDING)

    def order(self, needs: Collection[Need]) -> None:
        """Have these built, in place of what was ordered before."""
        before, self._needs = self._keys, needs
        self._keys = kernels.order(needs, self.label)
        orders.withdraw(set(before) - set(self._keys))
        native.order()

    def begin(self, needs: Collection[Need], programs: str) -> None:
        """Get a new plan's kernels. `programs` describes it in a way that is equal on all ranks."""
        self._needs = needs
        if self.setting != "background":
            self._ranks.turn_to(programs)
            self.finish()
        elif not self._agreed.issuperset(needs):
            self._ranks.turn_to(programs)
            self.eager_reason = _BUILDING
            self.poll()

    def poll(self) -> None:
        """Once a step while building: change over if it is time."""
        try:
            self.order(self._needs)
            if self._ranks.is_time(orders.have_arrived(self._keys)):
                self.finish()
        except Exception as error:
            self.give_up(error)

    def finish(self) -> None:
        """Wait for the kernels."""
        try:
            self.order(self._needs)
            kernels.load(self._needs, self.label)
        except CompileError as error:
            self.give_up(error)
        else:
            self.eager_reason = None
            self._agreed.update(self._needs)
            if cause := self._ranks.claim(None):
                self.give_up(CompileError(f"another rank cannot: {cause}"))

    def give_up(self, error: Exception) -> None:
        """Run eagerly from now on, with a warning; or raise, if that is not allowed."""
        cause = str(error)
        if self.setting is True or not self._ranks.claim(cause):
            advice = (
                "With compile=False it runs eagerly."
                if self.setting is True
                else "Other ranks run compiled; give them all compile=False to run eagerly."
            )
            raise RuntimeError(f"compiled_optim cannot compile: {cause}. {advice}") from error
        self.eager_reason = cause
        if cause not in _warned:
            _warned.add(cause)
            message = f"compiled_optim runs eagerly, as it cannot compile: {cause}"
            warnings.warn(message, stacklevel=2)
