"""Each rule's whole step beside its peers or a per-tensor loop, and against its bandwidth floor."""

from collections.abc import Iterator

from compiled_optim.bench.rules import IN_BACKWARD, RULES
from compiled_optim.bench.timing import Contender, stepping
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.loops import loop_step

FLOOR_TARGET = 70
# On the small set, then on the large ones. The first of each pair is the aim, the second the least.
PEER_TARGETS = {
    "AdamW": ((6, 4), (1.0, 0.9)),
    "Lamb": ((20, 12), (2.3, 1.7)),
    "SGDLARS": ((25,), (2.2,)),
}


def peer_contender(case: Case, factory: peers.Factory) -> Contender:
    params = case.workload.parameters()
    return stepping(factory(params).step, params, case.workload)


def peer_factories(case: Case) -> dict[str, peers.Factory]:
    on_cpu = case.device.type == "cpu"
    if case.rule_name in ("Lamb", "SGDLARS"):
        others = peers.pytorch_optimizer_peers(case.rule) if on_cpu else {}
        return peers.timm_peers(case.rule) | others
    if case.rule_name in ("SGD", "Adam", "AdamW") or (case.rule_name == "Adagrad" and on_cpu):
        return {"torch fused": peers.torch_fused(case.rule)}
    return {}


def run(case: Case) -> Iterator[Row]:
    rule, small = case.rule_name, case.set == "small"
    rivals = {name: peer_contender(case, make) for name, make in peer_factories(case).items()}
    contenders = {"ours": case.contender(case.rule.contender), **rivals}
    if rule not in PEER_TARGETS and case.set != "gpt2":
        params = case.workload.parameters()
        contenders["loop"] = stepping(loop_step(case.rule, params), params, case.workload)
    on_cpu = case.device.type == "cpu"
    timings, floor_rows = case.measure_with_floor(contenders, FLOOR_TARGET if on_cpu else None)

    if rivals:
        against = "torch's fused step" if "torch fused" in rivals else "the fastest peer"
        targets = case.on_cpu(*PEER_TARGETS.get(rule, ((), ()))[0 if small else 1])
        yield speedup(against, timings, rivals, targets=targets, charted=bool(targets))
    if rule == "SGDLARS":
        targets = case.on_cpu(15 if small else 1.8)
        yield speedup("timm", timings, ["timm", "timm foreach"], targets=targets)
    if "loop" in contenders:
        target = 10 if small else 1.5 if rule == "RescaleAdam" else 2
        yield speedup("a per-tensor loop", timings, ["loop"], targets=case.on_cpu(target))
    yield from floor_rows


STEPS = Suite(
    "The step, beside peers, loops and the bandwidth floor",
    run,
    rules=(*PEER_TARGETS, *(r for r in RULES if r not in (*PEER_TARGETS, *IN_BACKWARD))),
    packages=("timm", "pytorch_optimizer"),
)
