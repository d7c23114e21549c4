"""Each rule's whole step beside its peers or a per-tensor loop, and against its bandwidth floor."""

from collections.abc import Iterator

from compiled_optim.tool.bench.timing import Contender, stepping
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.loops import loop_step

FLOOR_TARGET = 70
PEER_TARGETS = {
    "AdamW": {"ppo": 4, "nanogpt": 2.2, "small": 16, "resnet50": 1.25, "gpt2": 1.05},
    "Lamb": {"small": 25, "resnet50": 2.3, "gpt2": 3},
    "SGDLARS": {"small": 25, "resnet50": 2.2, "gpt2": 2.2},
}
BESIDE_LOOPS = ("SGD", "Adam", "Adagrad", "SparseLamb", "LARS", "AGC")
BESIDE_LOOPS += ("DeltaAdaGrad", "RescaleAdam")


def peer_contender(case: Case, factory: peers.Factory, compiles: bool = False) -> Contender:
    if case.rehearsal and not compiles:
        return Contender(lambda: None)
    params = case.workload.parameters()
    return case.rule.stepping(factory(params).step, params, case.workload)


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
        target = PEER_TARGETS.get(rule, {}).get(case.set)
        targets = case.on_cpu(target) if target else ()
        yield speedup(against, timings, rivals, targets=targets, charted=bool(targets))
    if rule == "SGDLARS":
        targets = case.on_cpu(15 if small else 1.8)
        yield speedup("timm", timings, ["timm", "timm foreach"], targets=targets)
    if "loop" in contenders:
        target = 10 if small else 1.5 if rule == "RescaleAdam" else 2
        if (rule, case.set) == ("SparseLamb", "resnet50"):  # a convolution's rows are very short
            target = 1
        yield speedup("a per-tensor loop", timings, ["loop"], targets=case.on_cpu(target))
    yield from floor_rows


STEPS = Suite(
    "The step, beside peers, loops and the bandwidth floor",
    run,
    rules=(*PEER_TARGETS, *BESIDE_LOOPS),
    packages=("timm", "pytorch_optimizer"),
    more_sets=dict.fromkeys(("AdamW", "Lamb"), ("ppo", "nanogpt")),
)
