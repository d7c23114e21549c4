"""Runs the script's iterations in turns with and without the switch, and compares their times."""

import math
import random
import statistics
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# Turns grow as the run goes on, so that a short run has several and a long one is little disturbed.
_ROUNDS_AT_A_LENGTH = 8
_MAX_DOUBLINGS = 3
# A turn that the profiler's own work disturbs starts again, but is given up after this many times.
_MAX_RESTARTS = 3
# This share of the highest and of the lowest savings is left out, because the machine or the script
# does some things only now and then.
_TRIMMED_SHARE = 0.2
_MIN_ROUNDS = 3
# The number of switched iterations that come before the comparison.
SWITCHED_WARM_UP = 2
# Student's t for 95%, by degrees of freedom. Beyond these it is near 2.1.
_STUDENT_T = {1: 12.7, 2: 4.3, 3: 3.2, 4: 2.8, 5: 2.6, 6: 2.45, 7: 2.4, 8: 2.3, 9: 2.3}


class Mode(Enum):
    """How the optimizers take their steps in a turn."""

    PLAIN = auto()
    SWITCHED = auto()
    FUSED = auto()
    # Plain, but the profiler waits for the device around each call, to learn what that costs.
    SYNCHRONIZED = auto()


class Saving(NamedTuple):
    """The seconds that an iteration gains, and the half-width of their 95% interval."""

    seconds: float
    margin: float


class Turns:
    """Each round gives every mode one turn, in an order that no period of the script can match."""

    def __init__(self, is_comparing: bool) -> None:
        self.mode = Mode.SYNCHRONIZED
        self.is_comparing = is_comparing
        # These join the rounds once the profiler knows that they apply.
        self._other_modes: list[Mode] = []
        # The script's first iterations allocate, and the first switched ones build.
        self._warm_up: list[Mode] = []
        if is_comparing:
            self._warm_up = [Mode.SYNCHRONIZED] + [Mode.SWITCHED] * SWITCHED_WARM_UP
        self.is_warming_up = True
        self._is_disturbed = False
        # For each round, the mean seconds of an iteration in each mode.
        self.rounds: list[dict[Mode, float]] = []
        self._random = random.Random(0)
        self._due: list[Mode] = []
        self._times: list[float] = []
        self._length = 1
        self._restarts = 0

    @property
    def is_boundary(self) -> bool:
        """Whether the device must have finished before the present iteration counts as ended."""
        return self.is_warming_up or self._is_disturbed or len(self._times) + 1 >= self._length

    @property
    def is_building(self) -> bool:
        return self.is_warming_up and self.mode is Mode.SWITCHED

    def join(self, mode: Mode) -> None:
        if mode not in self._other_modes:
            self._other_modes.append(mode)

    def disturb(self) -> None:
        """Say that the time of the present iteration is not typical, and must not be compared."""
        self._is_disturbed = True

    def end_iteration(self, seconds: float) -> None:
        was_disturbed = self._is_disturbed
        self._is_disturbed = False
        if self._warm_up:
            self.mode = self._warm_up.pop(0)
        elif self.is_warming_up:
            self.is_warming_up = False
            self._begin_turn()
        elif was_disturbed:
            self._times = []
            self._restarts += 1
            if self._restarts > _MAX_RESTARTS:
                self._begin_turn()
        else:
            self._times.append(seconds)
            if len(self._times) == self._length and self.is_comparing:
                self.rounds[-1][self.mode] = statistics.fmean(self._times)
                self._begin_turn()

    def saving(self, mode: Mode, against: Mode = Mode.PLAIN) -> Saving | None:
        """What an iteration in `mode` saves, from the rounds that have had both modes."""
        savings = [
            seconds[against] - seconds[mode]
            for seconds in self.rounds
            if mode in seconds and against in seconds
        ]
        return _trimmed_mean(savings) if savings else None

    def _begin_turn(self) -> None:
        self._times = []
        self._restarts = 0
        if not self.is_comparing:
            return
        if not self._due:
            self._due = [Mode.PLAIN, Mode.SWITCHED, *self._other_modes]
            self._random.shuffle(self._due)
            self._length = 2 ** min(len(self.rounds) // _ROUNDS_AT_A_LENGTH, _MAX_DOUBLINGS)
            self.rounds.append({})
        self.mode = self._due.pop()


def _trimmed_mean(values: Sequence[float]) -> Saving:
    """The trimmed mean, with the interval of Tukey and McLaughlin (Sankhyā A 25, 1963)."""
    ordered = sorted(values)
    cut = int(_TRIMMED_SHARE * len(values))
    kept = ordered[cut : len(ordered) - cut]
    if len(kept) < _MIN_ROUNDS:
        return Saving(statistics.fmean(kept), math.inf)
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = statistics.stdev(winsorised) * math.sqrt(len(ordered)) / len(kept)
    return Saving(statistics.fmean(kept), _STUDENT_T.get(len(kept) - 1, 2.1) * error)
