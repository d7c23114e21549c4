"""What a suite is given and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from compiled_optim.bench.bandwidth import Bandwidth
from compiled_optim.bench.report import format_figure
from compiled_optim.bench.rules import RULES, Rule
from compiled_optim.bench.shapes import SHAPE_SETS, Workload, parse_shapes, shape_set
from compiled_optim.bench.timing import Contender, Timing, measure

USUAL_SETS = ("small", "resnet50", "gpt2")
Timings = Mapping[str, Timing]


@dataclass(frozen=True)
class Row:
    """One figure. `targets` are bounds on it, the hardest first; `detail` says what it rests on."""

    measure: str
    value: float
    unit: str
    targets: tuple[float, ...] = ()
    at_most: bool = False
    detail: str = ""
    charted: bool = False
    times: dict[str, dict[str, float]] = field(default_factory=dict)

    def show(self, value: float) -> str:
        return format_figure(value) + (self.unit if self.unit in ("x", "%") else f" {self.unit}")

    @property
    def target(self) -> str:
        return (
            f"{'≤' if self.at_most else '≥'} {self.show(self.targets[0])}" if self.targets else ""
        )

    @property
    def verdict(self) -> str:
        if not self.targets:
            return ""
        met = [t for t in self.targets if (self.value <= t if self.at_most else self.value >= t)]
        if not met:
            return "missed"
        return "met" if met[0] == self.targets[0] else f"missed ({self.show(met[0])} met)"


def timed_row(measure: str, value: float, unit: str, timings: Timings, **fields) -> Row:
    times = {
        name: {"median_ms": 1e3 * t.median, "spread_ms": 1e3 * t.spread, "runs": len(t.samples)}
        for name, t in timings.items()
    }
    detail = "; ".join(
        f"{name} {format_figure(t['median_ms'])} ms (IQR {format_figure(t['spread_ms'])})"
        for name, t in times.items()
    )
    return Row(measure, value, unit, detail=detail, times=times, **fields)


def speedup(
    against: str, timings: Timings, rivals: Iterable[str], ours: str = "ours", **fields
) -> Row:
    """How many times faster `ours` is than the fastest of `rivals`."""
    shown = {name: timings[name] for name in (ours, *rivals)}
    best = min(timing.median for name, timing in shown.items() if name != ours)
    return timed_row(f"speed-up over {against}", best / shown[ours].median, "x", shown, **fields)


@dataclass(frozen=True)
class Case:
    """One rule on one set, which is a name or a list of shapes."""

    rule_name: str
    set: str
    device_name: str = "cpu"
    seconds: float = 1.0

    @property
    def rule(self) -> Rule:
        return RULES[self.rule_name]

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    @cached_property
    def specs(self) -> list[Tensor]:
        return shape_set(self.set) if self.set in SHAPE_SETS else parse_shapes(self.set)

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.specs, self.device)

    def contender(self, build: Callable[..., Contender], **keywords) -> Contender:
        """Call `build(params, workload)` with parameters of its own."""
        return build(self.workload.parameters(), self.workload, **keywords)

    def measure(self, contenders: Mapping[str, Contender]) -> dict[str, Timing]:
        return measure(contenders, self.device, seconds=self.seconds, warmup=1)

    def measure_with_floor(
        self, contenders: Mapping[str, Contender], target: float | None, ours: str = "ours"
    ) -> tuple[dict[str, Timing], list[Row]]:
        """Also the share of the bandwidth floor, on the one set that no cache can hold."""
        if self.set != "gpt2":
            return self.measure(contenders), []
        bandwidth = Bandwidth(self.device)
        timings = self.measure({**contenders, **bandwidth.contenders})
        rate, floor = bandwidth.bytes_per_second(timings), self.rule.floor_bytes(self.specs)
        row = Row(
            "share of the bandwidth floor",
            100 * floor / rate / timings[ours].median,
            "%",
            targets=(target,) if target else (),
            detail=f"{floor / 1e9:.2f} GB in {format_figure(1e3 * timings[ours].median)} ms; "
            f"bandwidth {format_figure(rate / 1e9)} GB/s",
        )
        return timings, [row]

    def on_cpu(self, *targets: float) -> tuple[float, ...]:
        """Targets that were set for a CPU; on CUDA the figure is only reported."""
        return targets if self.device.type == "cpu" else ()


@dataclass(frozen=True)
class Suite:
    title: str
    run: Callable[[Case], Iterable[Row]]
    rules: tuple[str, ...]
    sets: tuple[str, ...] = USUAL_SETS
    sets_on_request: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    packages: tuple[str, ...] = ()
    more_sets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by rule

    def sets_of(self, rule: str) -> tuple[str, ...]:
        return self.sets + self.more_sets.get(rule, ())
