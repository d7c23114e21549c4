"""Start-up time, and the peers that compile. Both take minutes, nearly all of it the peers'."""

import tempfile
from collections.abc import Iterator

from compiled_optim.bench.timing import Contender, stepping, time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.isolated import in_process
from perf.suites.steps import peer_contender


def first_steps_seconds(case: Case, ours: bool) -> float:
    """Construction and three steps."""
    params, steps = case.workload.parameters(), []

    def construct() -> None:
        steps.append(
            case.rule.step(params) if ours else peers.torch_compiled_step(case.rule, params)
        )

    seconds = time_once(Contender(construct), case.device)
    contender = stepping(steps[0], params, case.workload)
    return seconds + sum(time_once(contender, case.device) for _ in range(3))


def _in_new_cache(case: Case, ours: bool, runs: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
        caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
        env = dict.fromkeys(caches, folder)
        return [in_process(first_steps_seconds, case, ours, env=env) for _ in range(runs)]


def startup(case: Case) -> Iterator[Row]:
    cold, warm = _in_new_cache(case, ours=True, runs=2)
    yield Row("first three steps, empty cache", cold, "s", detail="one run, in a new process")
    yield Row("first three steps, warm cache", warm, "s", detail="one run, in a new process")
    if case.rule_name == "AdamW":
        (theirs,) = _in_new_cache(case, ours=False, runs=1)
        yield Row(
            "speed-up over torch.compile(AdamW.step), empty cache",
            theirs / cold,
            "x",
            targets=case.on_cpu(3),
            detail=f"ours {cold:.1f} s; torch.compile {theirs:.1f} s",
        )


def compiled_peers(case: Case) -> Iterator[Row]:
    params = case.workload.parameters()
    step = peers.torch_compiled_step(case.rule, params)
    rivals = {"torch.compile": stepping(step, params, case.workload)}
    if case.device.type == "cpu":
        rivals["HeavyBall"] = peer_contender(case, peers.heavyball_adamw(case.rule))
    for rival in rivals.values():  # they may compile again in their second and third steps
        for _ in range(2):
            time_once(rival, case.device)
    timings = case.measure({"ours": case.contender(case.rule.contender), **rivals})
    for name in rivals:
        yield speedup(name, timings, [name])


STARTUP = Suite("Start-up", startup, ("AdamW", "Lamb"), ("resnet50",), ("gpt2",))
COMPILED_PEERS = Suite(
    "Peers that compile",
    compiled_peers,
    ("AdamW",),
    ("resnet50",),
    ("gpt2",),
    packages=("heavyball",),
)
