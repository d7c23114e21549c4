"""Times one rule on one set of shapes, beside the optimizer that it reproduces.

A path is one way to take the step: ours compiled, eager or captured, or a reference's.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from compiled_optim.kernels.loader import kernel_count
from compiled_optim.kernels.target import compiler_problem

from . import memory
from .bandwidth import PROBE_BYTES, Bandwidth
from .errors import BenchError
from .graphs import replaying
from .references import PACKAGES, ReferenceFactory, references
from .rules import IN_BACKWARD, BenchRule
from .shapes import Workload, byte_count, element_count
from .timing import Contender, measure, synchronize

PATHS = ("compiled", "eager", "captured", "torch")
COMPILED_PATHS = ("compiled", "captured")
ContenderBuilder = Callable[[Sequence[Tensor], Workload], Contender]


@dataclass(frozen=True)
class Result:
    """The figures of one path."""

    path: str
    median_ms: float
    spread_ms: float
    # The shortest time that the memory's bandwidth allows, divided by the median.
    floor_share: float
    peak_bytes: int | None
    compile_seconds: float | None
    # Against the fastest path that compiles nothing. None if there is none, or it is as fast.
    earn_back_steps: int | None


@dataclass(frozen=True)
class Comparison:
    rule: str
    set: str
    tensors: int
    elements: int
    floor_bytes: int
    bandwidth_bytes_per_second: float
    rounds: int
    results: list[Result]


def reference_builder(rule: BenchRule, factory: ReferenceFactory) -> ContenderBuilder:
    return lambda params, workload: rule.stepping(factory(params).step, params, workload)


def captured_torch_builder(rule: BenchRule) -> ContenderBuilder:
    make = partial(getattr(torch.optim, rule.name), **rule.options, fused=True, capturable=True)
    return lambda params, workload: replaying(make(params).step, params, workload)


def builders(
    rule: BenchRule, paths: Collection[str], device: torch.device
) -> dict[str, ContenderBuilder]:
    """Those of `paths` that exist for this rule on this device."""
    found: dict[str, ContenderBuilder] = {}
    on_cuda = device.type == "cuda"
    if "compiled" in paths:
        found["compiled"] = partial(rule.contender, compile=True)
    if "eager" in paths:
        found["eager"] = partial(rule.contender, compile=False)
    fits_a_graph = rule.name not in (*IN_BACKWARD, "SparseAdam") and rule.period == 1
    if "captured" in paths and on_cuda and fits_a_graph:
        found["captured"] = lambda params, workload: replaying(
            rule.step(params, compile=True), params, workload
        )
    if "torch" in paths:
        for name, factory in references(rule, device).items():
            found[name] = reference_builder(rule, factory)
        if "captured" in found and rule.name in ("Adam", "AdamW"):
            found["torch captured"] = captured_torch_builder(rule)
    return found


def earn_back_steps(compile_seconds: float, step: float, other_step: float | None) -> int | None:
    if other_step is None or other_step <= step:
        return None
    return math.ceil(compile_seconds / (other_step - step))


def _start(build: ContenderBuilder, workload: Workload) -> tuple[Contender, float, int | None]:
    """A contender after its first steps, the seconds that those took, and its peak memory."""
    device = workload.device
    params = workload.parameters()
    baseline = memory.reset_peak(device) if memory.can_track_peak(device) else None
    start = time.perf_counter()
    contender = build(params, workload)
    for _ in range(2):
        contender.before()
        contender.run()
        contender.after()
    synchronize(device)
    seconds = time.perf_counter() - start
    if baseline is None:
        return contender, seconds, None
    already_held = byte_count(params) + workload.recycled_bytes
    return contender, seconds, memory.peak_bytes(device) - baseline + already_held


@dataclass
class Bench:
    device: torch.device
    paths: Collection[str]
    seconds: float
    # Kernels serve every model, so a rule's compile time is all that it has cost in this run.
    _compile_seconds: dict[str, float] = field(default_factory=dict)

    def check(self, rule: BenchRule, set_name: str, specs: Sequence[Tensor]) -> None:
        """Refuse, before anything is allocated, a comparison that cannot run."""
        found = builders(rule, self.paths, self.device)
        if not found:
            problem = f"{rule.name} has no {' or '.join(self.paths)} path on {self.device}"
            if "torch" in self.paths and rule.name in PACKAGES:
                problem += f": its reference, {PACKAGES[rule.name]}, is not installed"
            raise BenchError(problem)
        if not specs:
            raise BenchError(f"{rule.name} is measured on matrices, and {set_name} has none")
        # Each path has weights and state. Gradients, their template and temporaries come on top.
        static_gradients = sum("captured" in path for path in found)
        copies = len(found) * (1 + rule.state_tensors) + static_gradients + 5
        needed = copies * byte_count(specs) + 2 * PROBE_BYTES[self.device.type]
        memory.require_memory(needed, self.device, f"comparing {rule.name} on {set_name}")
        if found.keys() & set(COMPILED_PATHS) and (cause := compiler_problem(self.device)):
            raise BenchError(f"cannot compile: {cause}. To go without, pass --paths eager torch")

    def compare(
        self,
        rule: BenchRule,
        set_name: str,
        specs: Sequence[Tensor],
        status: Callable[[str], object],
    ) -> Comparison:
        workload = Workload(specs, self.device)
        contenders = {}
        peaks = {}
        for path, build in builders(rule, self.paths, self.device).items():
            status(f"{'compiling' if path in COMPILED_PATHS else 'starting'} {path}")
            contenders[path], peaks[path] = self._start_without_compiler(rule, build, workload)

        bandwidth = Bandwidth(self.device)
        timings = measure(
            contenders | bandwidth.contenders,
            self.device,
            seconds=self.seconds,
            warmup=rule.warmup,
            progress=lambda fraction: status(f"timing, {fraction:.0%}"),
        )
        bytes_per_second = bandwidth.bytes_per_second(timings)
        floor_bytes = rule.floor_bytes(specs)
        uncompiled = [timings[path].median for path in contenders if path not in COMPILED_PATHS]
        fastest_uncompiled = min(uncompiled, default=None)
        results = []
        for path in contenders:
            timing = timings[path]
            compile_seconds = None
            steps = None
            if path in COMPILED_PATHS:
                compile_seconds = self._compile_seconds.get(rule.name, 0.0)
                steps = earn_back_steps(compile_seconds, timing.median, fastest_uncompiled)
            result = Result(
                path=path,
                median_ms=1e3 * timing.median,
                spread_ms=1e3 * timing.spread,
                floor_share=floor_bytes / bytes_per_second / timing.median,
                peak_bytes=peaks[path],
                compile_seconds=compile_seconds,
                earn_back_steps=steps,
            )
            results.append(result)
        return Comparison(
            rule=rule.name,
            set=set_name,
            tensors=len(specs),
            elements=element_count(specs),
            floor_bytes=floor_bytes,
            bandwidth_bytes_per_second=bytes_per_second,
            rounds=len(timing.samples),
            results=results,
        )

    def _start_without_compiler(
        self, rule: BenchRule, build: ContenderBuilder, workload: Workload
    ) -> tuple[Contender, int | None]:
        """Return a started contender and its peak memory, without the compiler's share of that.

        If the start compiles, it is repeated, and the difference in time counts as compile time.
        """
        kernels = kernel_count()
        contender, first, peak = _start(build, workload)
        if kernel_count() > kernels:
            del contender
            contender, second, peak = _start(build, workload)
            spent = self._compile_seconds.get(rule.name, 0.0)
            self._compile_seconds[rule.name] = spent + max(first - second, 0.0)
        return contender, peak
