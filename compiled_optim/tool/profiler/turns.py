"""Runs the script's iterations in turns with and without the switch, and compares their times."""

import math
import random
import statistics
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# Turns grow as the run goes on, so that a short run has several and a long one is little disturbed.
_ROUNDS_AT_A_LENGTH, _MOST_DOUBLINGS = 8, 3
_MOST_RESTARTS = 3
# The share of the rounds that is left out at either end, for what the machine or the script does
# only now and then.
_TRIMMED = 0.2
_FEWEST_ROUNDS = 3
SWITCHED_WARM_UP = 2
# Student's t for 95%, by degrees of freedom. Beyond these it is near 2.1.
_T = {1: 12.7, 2: 4.3, 3: 3.2, 4: 2.8, 5: 2.6, 6: 2.45, 7: 2.4, 8: 2.3, 9: 2.3}


class Way(Enum):
    PLAIN = auto()
    SWITCHED = auto()
    FUSED = auto()
    # Plain, but the profiler waits for the device around each call, to learn what that costs.
    WAITING = auto()


class Saving(NamedTuple):
    """The seconds that an iteration gains, and the half-width of their 95% interval."""

    seconds: float
    margin: float


class Turns:
    """Each round gives every way one turn, in an order that no period of the script can match."""

    def __init__(self, is_comparing: bool) -> None:
        self.way = Way.WAITING
        self.is_comparing = is_comparing
        # These join the rounds once the profiler knows that they apply.
        self._other_ways: list[Way] = []
        # The script's first iterations allocate, and the first switched ones build.
        self._warm_up = [Way.WAITING] + [Way.SWITCHED] * SWITCHED_WARM_UP if is_comparing else []
        self.is_warming_up = True
        self.is_disturbed = False
        # The mean seconds of an iteration in each turn.
        self.rounds: list[dict[Way, float]] = []
        self._random = random.Random(0)
        self._due: list[Way] = []
        self._times: list[float] = []
        self._length, self._restarts = 1, 0

    @property
    def is_boundary(self) -> bool:
        """Whether the device must have finished before the present iteration counts as ended."""
        return self.is_warming_up or self.is_disturbed or len(self._times) + 1 >= self._length

    @property
    def is_building(self) -> bool:
        return self.is_warming_up and self.way is Way.SWITCHED

    def join(self, way: Way) -> None:
        if way not in self._other_ways:
            self._other_ways.append(way)

    def end_iteration(self, seconds: float) -> None:
        was_disturbed, self.is_disturbed = self.is_disturbed, False
        if self._warm_up:
            self.way = self._warm_up.pop(0)
        elif self.is_warming_up:
            self.is_warming_up = False
            self._begin_turn()
        elif was_disturbed:
            self._times, self._restarts = [], self._restarts + 1
            if self._restarts > _MOST_RESTARTS:
                self._begin_turn()
        else:
            self._times.append(seconds)
            if len(self._times) == self._length and self.is_comparing:
                self.rounds[-1][self.way] = statistics.fmean(self._times)
                self._begin_turn()

    def saving(self, way: Way, against: Way = Way.PLAIN) -> Saving | None:
        pairs = [turns for turns in self.rounds if way in turns and against in turns]
        return _trimmed_mean([turns[against] - turns[way] for turns in pairs]) if pairs else None

    def _begin_turn(self) -> None:
        self._times, self._restarts = [], 0
        if not self.is_comparing:
            return
        if not self._due:
            self._due = [Way.PLAIN, Way.SWITCHED, *self._other_ways]
            self._random.shuffle(self._due)
            self._length = 2 ** min(len(self.rounds) // _ROUNDS_AT_A_LENGTH, _MOST_DOUBLINGS)
            self.rounds.append({})
        self.way = self._due.pop()


def _trimmed_mean(values: Sequence[float]) -> Saving:
    """With the interval of Tukey and McLaughlin (Sankhyā A 25, 1963)."""
    ordered, cut = sorted(values), int(_TRIMMED * len(values))
    kept = ordered[cut : len(ordered) - cut]
    if len(kept) < _FEWEST_ROUNDS:
        return Saving(statistics.fmean(kept), math.inf)
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = statistics.stdev(winsorised) * math.sqrt(len(ordered)) / len(kept)
    return Saving(statistics.fmean(kept), _T.get(len(kept) - 1, 2.1) * error)
