"""What a suite is given and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from compiled_optim.tool.bench.bandwidth import Bandwidth
from compiled_optim.tool.bench.report import format_figure
from compiled_optim.tool.bench.rules import RULES, BenchRule
from compiled_optim.tool.bench.shapes import SHAPE_SETS, Workload, parse_shapes, shape_set
from compiled_optim.tool.bench.timing import Contender, Timing, measure

USUAL_SETS = ("small", "resnet50", "gpt2")
# Muon's share of the nanogpt set: the matrices of its blocks.
NAMED_SHAPES = {"nanogpt-hidden": "4*128x384,4*128x128,4*128x512,4*512x128"}
Timings = Mapping[str, Timing]
bandwidth_probe = cache(Bandwidth)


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


def _specs(name: str) -> list[Tensor]:
    return shape_set(name) if name in SHAPE_SETS else parse_shapes(NAMED_SHAPES.get(name, name))


@cache
def _workload(name: str, device: torch.device) -> Workload:
    return Workload(_specs(name), device)


@dataclass(frozen=True)
class Case:
    """One rule on one set, which is a name or a list of shapes.

    A `rehearsal` steps once whatever compiles, so that it is built. Its figures mean nothing.
    """

    rule_name: str
    set: str
    device_name: str = "cpu"
    seconds: float = 1.0
    rehearsal: bool = False

    @property
    def rule(self) -> BenchRule:
        return RULES[self.rule_name]

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    @cached_property
    def specs(self) -> list[Tensor]:
        return _specs(self.set)

    @property
    def workload(self) -> Workload:
        return _workload(self.set, self.device)

    def longer(self, factor: float) -> "Case":
        return replace(self, seconds=factor * self.seconds)

    def contender(self, build: Callable[..., Contender], **keywords) -> Contender:
        """Call `build(params, workload)` with parameters of its own."""
        return build(self.workload.parameters(), self.workload, **keywords)

    def measure(self, contenders: Mapping[str, Contender]) -> dict[str, Timing]:
        if self.rehearsal:
            return measure(contenders, self.device, min_rounds=1, max_rounds=1, warmup=0)
        return measure(contenders, self.device, seconds=self.seconds, warmup=self.rule.warmup)

    def measure_with_floor(
        self,
        contenders: Mapping[str, Contender],
        target: float | None,
        ours: str = "ours",
        rule: BenchRule | None = None,
    ) -> tuple[dict[str, Timing], list[Row]]:
        """Also the share of the bandwidth floor, on the one set that no cache can hold."""
        if self.set != "gpt2":
            return self.measure(contenders), []
        bandwidth = bandwidth_probe(self.device)
        timings = self.measure({**contenders, **bandwidth.contenders})
        rate, floor = (
            bandwidth.bytes_per_second(timings),
            (rule or self.rule).floor_bytes(self.specs),
        )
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
    # False where `--build` has nothing to gain: other suites have its kernels, or it starts cold.
    rehearsed: bool = True

    def sets_of(self, rule: str) -> tuple[str, ...]:
        return self.sets + self.more_sets.get(rule, ())
