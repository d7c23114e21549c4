"""Decides, from the `compile` keyword, whether and when an optimizer's steps run kernels."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Literal

import torch

from compiled_optim.kernels import loaded as kernels
from compiled_optim.kernels.build_queue import CompileError, build_queue
from compiled_optim.kernels.loaded import KernelSpec
from compiled_optim.kernels.store import warn_once

from . import native
from .ranks import Agreement

Compile = bool | Literal["background"] | None
_BUILDING = "its kernels are being built"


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
        self._needs: Collection[KernelSpec] = ()
        self._keys: list[str] = []
        self.ranks = Agreement(label)
        self._agreed: set[KernelSpec] = set()

    @property
    def is_building(self) -> bool:
        return self.eager_reason == _BUILDING

    @property
    def wants_kernels(self) -> bool:
        return self.eager_reason in (None, _BUILDING)

    def anticipate(self, needs: Collection[KernelSpec], programs: str) -> None:
        """Start building. A rank that cannot says so now, before another takes a compiled step."""
        try:
            self.order(needs)
        except CompileError as error:
            self.ranks.turn_to(programs)
            self.ranks.claim(str(error))

    def order(self, needs: Collection[KernelSpec]) -> None:
        """Have these built, in place of what was ordered before."""
        build_queue.in_background = self.setting == "background"
        before, self._keys = self._keys, kernels.order(needs, self.label)
        if needs:
            native.order()
        if stale := set(before) - set(self._keys):
            build_queue.cancel(stale)

    def begin(self, needs: Collection[KernelSpec], programs: str) -> None:
        """Get a new plan's kernels. `programs` describes it in a way that is equal on all ranks."""
        self._needs = needs
        with self._or_give_up():
            self.ranks.turn_to(programs)
            self.order(needs)
            if self.setting != "background":
                self._finish()
            elif self.is_building or not self._agreed.issuperset(needs):
                self.eager_reason = _BUILDING
                self._poll()

    def change_over(self, wait: bool) -> None:
        """Before each step while building: stop running eagerly if it is time, or after a wait."""
        with self._or_give_up():
            self._finish() if wait else self._poll()

    def give_up(self, error: Exception) -> None:
        """Run eagerly from now on, with a warning; or raise, if that is not allowed."""
        cause, advice = str(error) or repr(error), None
        if self.setting is True:
            advice = "With compile=False it runs eagerly."
        else:
            with contextlib.suppress(Exception):  # reaching the other ranks may be what failed
                if self.ranks.claim(cause) is None:
                    advice = "Other ranks run compiled; give them all compile=False to run eagerly."
        if advice:
            raise RuntimeError(f"compiled_optim cannot compile: {cause}. {advice}") from error
        self.eager_reason = cause
        warn_once(f"compiled_optim runs eagerly, as it cannot compile: {cause}")

    @contextlib.contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.give_up(error)

    def _poll(self) -> None:
        # Another optimizer may have withdrawn the same order, or this process be a fork.
        if not all(map(build_queue.is_known, self._keys)):
            self.order(self._needs)
        if is_ready := build_queue.are_ready(self._keys):
            # A failure must be known before the ranks settle on a step.
            kernels.load(self._needs, self.label)
        if self.ranks.is_time(is_ready):
            self._finish()

    def _finish(self) -> None:
        kernels.load(self._needs, self.label)
        if cause := self.ranks.claim(None):
            raise CompileError(f"another rank cannot: {cause}")
        self.eager_reason = None
        self._agreed.update(self._needs)
