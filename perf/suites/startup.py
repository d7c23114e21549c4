"""Start-up time, and the peers that compile. Both take minutes, nearly all of it compilation."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from compiled_optim.engine import native
from compiled_optim.kernels.store import location
from compiled_optim.tool.bench.errors import BenchError
from compiled_optim.tool.bench.timing import stepping, time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.suites.steps import peer_contender

ROOT = Path(__file__).parents[2]
BASELINE = "b0e9e1f"  # the last commit without a kernel store
# Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
CACHES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


def export_baseline(folder: Path) -> Path:
    command = ["git", "archive", BASELINE, "compiled_optim"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(
            f"the cold start is compared with commit {BASELINE}, which needs git and a clone "
            "that holds that commit; in a shallow clone, run: git fetch --unshallow"
        ) from error
    folder.mkdir()
    subprocess.run(["tar", "-xf", "-"], cwd=folder, input=archive, check=True)
    return folder


def _python(arguments: list[str], caches: Path, store: Path, root: Path = ROOT) -> str:
    """The output of a new process that imports the package in `root`."""
    caches.mkdir(mode=0o700, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    env = os.environ | dict.fromkeys(CACHES, str(caches))
    env |= {"COMPILED_OPTIM_CACHE_DIR": str(store), "PYTHONPATH": path}
    return subprocess.check_output([sys.executable, "-P", *arguments], env=env, text=True)


def first_steps(case: Case, caches: Path, store: Path, root: Path = ROOT, **keywords: str) -> float:
    shapes = [list(spec.shape) for spec in case.specs]
    payload = json.dumps([case.rule_name, shapes, case.device_name, keywords])
    output = _python([str(ROOT / "perf/first_steps.py"), payload], caches, store, root)
    return float(output.split()[-1])


def warm_store(case: Case) -> Path:
    """The usual store, once it holds all that this case loads."""
    time_once(case.contender(case.rule.contender), case.device)
    native.fetch()
    return location()


def startup(case: Case) -> Iterator[Row]:
    def row(start: str, seconds: float, *targets: float) -> Row:
        measure, detail = f"construction and three steps, {start}", "one run, in a new process"
        return Row(measure, seconds, "s", case.on_cpu(*targets), at_most=True, detail=detail)

    # A background build may still be writing when its parent has gone.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        # Kernels do not depend on the model, so one set shows what building them costs.
        if case.set == "nanogpt":
            package = export_baseline(folder / "package")
            cold = first_steps(case, folder / "cold", folder / "store")
            yield row("nothing cached", cold)
            before = first_steps(case, folder / "baseline", folder / "unused", package)
            yield Row(
                f"time over that of commit {BASELINE}, nothing cached",
                cold / before,
                "x",
                targets=case.on_cpu(0.5),
                at_most=True,
                detail=f"ours {cold:.1f} s; {BASELINE} {before:.1f} s",
            )
        yield row("only the store warm", first_steps(case, folder / "warm", warm_store(case)), 0.3)
        seconds = first_steps(case, folder / "background", folder / "empty", compile="background")
        yield row('nothing cached, compile="background"', seconds, 0.5)


def run_command(case: Case) -> Iterator[Row]:
    payload = json.dumps([[list(spec.shape) for spec in case.specs], case.device_name])
    ways = {"python": [], "run": ["-m", "compiled_optim", "run"]}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as name:
        store = warm_store(case)
        for way in [*ways] * 2:
            script = [str(ROOT / "perf/plain_script.py"), str(time.time()), payload]
            seconds[way].append(float(_python([*ways[way], *script], Path(name), store)))
    plain, switched = map(min, seconds.values())
    yield Row(
        "added by `compiled-optim run` to a warm start and three steps",
        switched - plain,
        "s",
        case.on_cpu(0.3),
        at_most=True,
        detail=f"python {plain:.2f} s; run {switched:.2f} s; best of two, without torch's import",
    )


def compiled_peers(case: Case) -> Iterator[Row]:
    params = case.workload.parameters()
    step = peers.torch_compiled_step(case.rule, params)
    rivals = {"torch.compile": stepping(step, params, case.workload)}
    if case.device.type == "cpu":
        rivals["HeavyBall"] = peer_contender(case, peers.heavyball_adamw(case.rule), compiles=True)
    for rival in rivals.values():  # they may compile again in their second and third steps
        for _ in range(2):
            time_once(rival, case.device)
    # As in the `steps` suite, which shows how far the machine's speed has drifted since then.
    rivals["torch fused"] = peer_contender(case, peers.torch_fused(case.rule))
    timings = case.measure({"ours": case.contender(case.rule.contender), **rivals})
    for name in rivals:
        yield speedup(name, timings, [name])


STARTUP = Suite(
    "Start-up", startup, ("AdamW", "Lamb"), ("nanogpt", "resnet50"), ("gpt2",), rehearsed=False
)
RUN = Suite("The run command", run_command, ("AdamW",), ("nanogpt",), ("gpt2",), rehearsed=False)
COMPILED_PEERS = Suite(
    "Peers that compile",
    compiled_peers,
    ("AdamW",),
    ("resnet50",),
    ("gpt2",),
    packages=("heavyball",),
)
