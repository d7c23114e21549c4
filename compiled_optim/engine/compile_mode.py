"""Decides, from the `compile` keyword, whether and when an optimizer's steps run kernels."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Literal

import torch

from compiled_optim.kernels import loader
from compiled_optim.kernels.build_queue import CompileError, build_queue
from compiled_optim.kernels.loader import KernelSpec
from compiled_optim.kernels.store import warn_once

from . import native
from .ranks import RankAgreement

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


class CompileMode:
    def __init__(self, compile: Compile, label: str) -> None:
        self.setting = resolve(compile)
        self.label = label
        reasons: dict[Compile, str] = {False: "compile is off", "background": _BUILDING}
        # None while steps run kernels.
        self.eager_reason = reasons.get(self.setting)
        self._needs: Collection[KernelSpec] = ()
        self._keys: list[str] = []
        self._ranks = RankAgreement(label)
        self._agreed: set[KernelSpec] = set()

    @property
    def is_building(self) -> bool:
        return self.eager_reason == _BUILDING

    @property
    def wants_kernels(self) -> bool:
        return self.eager_reason in (None, _BUILDING)

    def count_step(self) -> None:
        if self.eager_reason is not None:
            self._ranks.count_step()

    def anticipate(self, needs: Collection[KernelSpec], programs: str) -> None:
        """Start building. A rank that cannot says so now, before another takes a compiled step."""
        try:
            self.request(needs)
        except CompileError as error:
            self._ranks.turn_to(programs)
            self._ranks.claim(str(error))

    def request(self, needs: Collection[KernelSpec]) -> None:
        """Have these built, in place of what was requested before."""
        build_queue.set_background(self.setting == "background")
        before, self._keys = self._keys, loader.start_building(needs, self.label)
        if needs:
            native.request()
        if stale := set(before) - set(self._keys):
            build_queue.cancel(stale)

    def begin(self, needs: Collection[KernelSpec], programs: str) -> None:
        """Get a new plan's kernels. `programs` describes it in a way that is equal on all ranks."""
        self._needs = needs
        with self._or_give_up():
            self._ranks.turn_to(programs)
            self.request(needs)
            if self.setting != "background":
                self._finish()
            elif self.is_building or not self._agreed.issuperset(needs):
                self.eager_reason = _BUILDING
                self._poll()

    def change_over(self, wait: bool) -> None:
        """Before each step while building: stop running eagerly if it is time, or after a wait."""
        with self._or_give_up():
            if wait:
                self._finish()
            else:
                self._poll()

    def give_up(self, error: Exception) -> None:
        """Run eagerly from now on, with a warning; or raise, if that is not allowed."""
        cause = str(error) or repr(error)
        advice = None
        if self.setting is True:
            advice = "With compile=False it runs eagerly."
        else:
            with contextlib.suppress(Exception):  # reaching the other ranks may be what failed
                if self._ranks.claim(cause) is None:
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
        # Another optimizer may have cancelled the same build, or this process be a fork.
        if not all(map(build_queue.is_known, self._keys)):
            self.request(self._needs)
        if is_ready := build_queue.are_ready(self._keys):
            # A failure must be known before the ranks settle on a step.
            loader.load(self._needs, self.label)
        if self._ranks.is_time(is_ready):
            self._finish()

    def _finish(self) -> None:
        loader.load(self._needs, self.label)
        if cause := self._ranks.claim(None):
            raise CompileError(f"another rank cannot: {cause}")
        self.eager_reason = None
        self._agreed.update(self._needs)
