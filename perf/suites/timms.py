"""ADOPT, MARS, Adan and Kron, beside every form of timm's and of pytorch_optimizer's."""

from collections.abc import Iterator
from dataclasses import replace

from compiled_optim.tool.bench.rules import BenchRule
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.suites.steps import peer_contender

FLOOR_TARGET, SMALL_TARGET = 75, 20
KRON_TARGETS = {"500*32x32": 5, "nanogpt-hidden": 1.1}
# Where Kron's schedule ends, and the steps from one fit to the next there.
LATE_PROBABILITY, LATE_PERIOD = 0.03, 34
AGAINST = "the fastest of timm and pytorch_optimizer"


def elementwise(case: Case) -> Iterator[Row]:
    # The target on gpt2 is the floor, and a loop's step there would take seconds to say nothing.
    factories = {} if case.set == "gpt2" else peers.both_packages(case.rule)
    rivals = {name: peer_contender(case, factory) for name, factory in factories.items()}
    timings, floor_rows = case.measure_with_floor(
        {"ours": case.contender(case.rule.contender), **rivals},
        FLOOR_TARGET if case.device.type == "cpu" else None,
    )
    if rivals:
        targets = case.on_cpu(SMALL_TARGET) if case.set == "small" else ()
        yield speedup(AGAINST, timings, rivals, targets=targets)
    yield from floor_rows


def kron(case: Case) -> Iterator[Row]:
    """At both ends of the schedule. The late steps are timed over whole periods."""
    yield _kron_row(case, 1.0, 1, "with a fit in every step")
    yield _kron_row(case, LATE_PROBABILITY, LATE_PERIOD, f"with a fit in 1 of {LATE_PERIOD} steps")


def _kron_row(case: Case, probability: float, period: int, label: str) -> Row:
    options = case.rule.options | {"preconditioner_update_probability": probability}
    rule: BenchRule = replace(case.rule, options=options, period=period)
    rivals = {
        name: replace(peer_contender(case, factory, compiles=True), period=period)
        for name, factory in peers.kron_peers(rule).items()
    }
    timings = case.measure({"ours": case.contender(rule.contender), **rivals})
    targets = case.on_cpu(KRON_TARGETS[case.set]) if case.set in KRON_TARGETS else ()
    return speedup(f"{AGAINST}, {label}", timings, rivals, targets=targets)


_PACKAGES = ("timm", "pytorch_optimizer")
ELEMENTWISE = Suite(
    "ADOPT, MARS and Adan",
    elementwise,
    rules=("ADOPT", "MARS", "Adan"),
    sets=("small", "gpt2"),
    sets_on_request=("resnet50",),
    packages=_PACKAGES,
)
KRON = Suite("PSGD Kron", kron, ("Kron",), tuple(KRON_TARGETS), packages=_PACKAGES)
