"""Rules that reproduce a public optimizer with no fused form, beside all the forms that it has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from compiled_optim.tool.bench.references import references
from compiled_optim.tool.bench.rules import BenchRule
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.suites.steps import peer_contender

FLOOR_TARGET, SMALL_TARGET = 75, 25
RESNET_TARGETS = {"RMSprop": 2.5, "RAdam": 3, "NAdam": 3, "Adafactor": 11}
DENSE = (*RESNET_TARGETS, "Adamax", "Adadelta", "ASGD", "Rprop")
DENSE += ("Lion", "AdamWScheduleFree", "Prodigy", "AdEMAMix")
# The mask's mean takes a pass over g and m. Lamb has such a pass, and reads g once more after it.
CAUTIOUS_TRANSFERS = {"AdamW": 9, "Lamb": 11, "Lion": 7}


def _compare(case: Case, rule: BenchRule, factories: Mapping[str, peers.Factory]) -> Iterator[Row]:
    # The target on gpt2 is the floor, and a loop's step there would take seconds to say nothing.
    factories = {} if case.set == "gpt2" else factories
    rivals = {name: peer_contender(case, make) for name, make in factories.items()}
    contenders = {"ours": case.contender(rule.contender), **rivals}
    on_cpu = case.device.type == "cpu"
    timings, floor_rows = case.measure_with_floor(
        contenders, FLOOR_TARGET if on_cpu else None, rule=rule
    )
    if rivals:
        target = {"small": SMALL_TARGET, "resnet50": RESNET_TARGETS.get(rule.name)}.get(case.set)
        targets = case.on_cpu(target) if target else ()
        charted = bool(targets) and rule.name in RESNET_TARGETS
        against = "the fastest form of its reference"
        yield speedup(against, timings, rivals, targets=targets, charted=charted)
    yield from floor_rows


def run(case: Case) -> Iterator[Row]:
    return _compare(case, case.rule, references(case.rule, case.device))


def cautious(case: Case) -> Iterator[Row]:
    options, transfers = case.rule.options | {"caution": True}, CAUTIOUS_TRANSFERS[case.rule_name]
    rule = replace(case.rule, options=options, transfers=transfers)
    return _compare(case, rule, peers.timm_peers(rule))


REFERENCES = Suite(
    "Optimizers that have no fused reference",
    run,
    rules=(*DENSE, "SparseAdam"),
    sets=(),
    packages=("lion_pytorch", "schedulefree", "prodigyopt", "pytorch_optimizer"),
    more_sets=dict.fromkeys(DENSE, ("small", "resnet50", "gpt2")) | {"SparseAdam": ("1000000x64",)},
)
CAUTION = Suite(
    "With caution=True, beside timm",
    cautious,
    rules=tuple(CAUTIOUS_TRANSFERS),
    sets=("small", "gpt2"),
    sets_on_request=("resnet50",),
    packages=("timm",),
)
