"""`python -m perf [suite ...]`: measure, print each row, and merge it into the results."""

import argparse
import gc
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from compiled_optim.tool.bench.errors import BenchError, require_known
from compiled_optim.tool.bench.machine import describe_machine, find_device, installed_versions
from compiled_optim.tool.bench.report import format_figure
from compiled_optim.tool.bench.rules import find_rule
from compiled_optim.tool.bench.timing import measure
from perf import peers, results
from perf.case import Case, Row, bandwidth_probe
from perf.suites import SUITES

RESULTS = Path(__file__).parent / "results"
_EVERYWHERE = ("timm", "lion_pytorch", "schedulefree", "prodigyopt", "torchao", "bitsandbytes")
PEERS = {"cpu": (*_EVERYWHERE, "pytorch_optimizer", "heavyball"), "cuda": _EVERYWHERE}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m perf",
        description="Measure the project's speed and memory targets.",
        epilog="suites:\n" + "\n".join(f"  {k:16}{suite.title}" for k, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="default: all on a CPU, `captured updates fused` on CUDA")
    add("--device", default="cpu", help="cpu (the default) or cuda[:N]")
    add("--rules", nargs="+", help="only these rules")
    add("--sets", nargs="+", help="only these shape sets")
    add("--seconds", type=float, default=1.0, help="to time a case for, in 5 rounds at least")
    add("--out", type=Path, help="the folder to merge results into (default: perf/results)")
    add("--no-save", action="store_true", help="only print")
    add("--build", action="store_true", help="only build the kernels, ours and the peers'")
    add("--render", action="store_true", help="only rewrite the tables and chart from the JSON")
    return parser


def _plan(args: argparse.Namespace, device: torch.device) -> list[tuple[str, Case]]:
    valid = {name: suite for name, suite in SUITES.items() if device.type in suite.devices}
    names = args.suites or (
        ["captured", "updates", "fused"] if device.type == "cuda" else list(valid)
    )
    for name in names:
        require_known(f"{device.type} suite", name, valid)
    known_sets = dict.fromkeys(
        s for suite in valid.values() for rule in suite.rules for s in suite.sets_of(rule)
    )
    for name in args.sets or ():
        require_known("set", name, known_sets)
    rules = [find_rule(name).name for name in args.rules or ()]
    plan = [
        (name, Case(rule, set_name, str(device), args.seconds, args.build))
        for name in names
        for rule in valid[name].rules
        if not rules or rule in rules
        for set_name in valid[name].sets_of(rule) + valid[name].sets_on_request
        if set_name in (args.sets or valid[name].sets_of(rule))
    ]
    if not plan:
        raise BenchError("none of these suites has a case with those rules and sets")
    if args.build:
        plan = [(name, case) for name, case in plan if valid[name].rehearsed]
    peers.require({p for name, _ in plan for p in valid[name].packages if p in PEERS[device.type]})
    return plan


def _order_kernels(plan: list[tuple[str, Case]]) -> list[object]:
    """While these optimizers live, the worker builds their kernels, several at a time."""
    cases = {case.rule_name: replace(case, set="32x32,32") for _, case in plan}
    return [case.rule.optimizer(case.workload.parameters()) for case in cases.values()]


def _with_bandwidth(rows: list[Row], case: Case) -> list[Row]:
    """A large step takes as long as its memory traffic. A shared host's bandwidth can halve
    between two cases, so their times compare only through it."""
    if case.set not in ("resnet50", "gpt2") or not any(row.times for row in rows):
        return rows
    probe = bandwidth_probe(case.device)
    rate = probe.bytes_per_second(measure(probe.contenders, case.device, seconds=0, warmup=0))
    note = f"; bandwidth afterwards {format_figure(rate / 1e9)} GB/s"
    return [replace(row, detail=row.detail + note) if row.times else row for row in rows]


def _run(args: argparse.Namespace) -> int:
    folder = args.out or RESULTS
    if args.render:
        if not any(folder.glob("*.json")):
            raise BenchError(f"there are no results in {folder}")
        results.render(folder)
        return 0
    device = find_device(args.device)
    plan = _plan(args, device)
    machine = describe_machine(device) | installed_versions(PEERS[device.type])
    # With 1, a failure to compile raises instead of being measured as if it were compiled.
    if os.environ.setdefault("COMPILED_OPTIM_COMPILE", "1") == "0":
        machine["compilation"] = "off"
        args.no_save |= args.out is None
    failed, missed, start = [], 0, time.perf_counter()
    spent, _ordered = Counter(), _order_kernels(plan) if args.build else []
    while plan:
        suite, case = plan.pop(0)  # a finished case must not keep its memory
        label = f"{suite}: {case.rule_name} on {case.set}"
        print(f"[{time.perf_counter() - start:3.0f} s, {len(plan)} more] {label}", flush=True)
        began = time.perf_counter()
        gc.collect()
        try:
            rows = list(SUITES[suite].run(case))
        except Exception as error:  # one broken case should not cost the rest of a long run
            if isinstance(error, BenchError):
                print(f"perf: error: {error}", file=sys.stderr)
            else:
                traceback.print_exc()
            failed.append(label)
            continue
        finally:
            spent[suite] += time.perf_counter() - began
        if args.build:
            continue
        rows = _with_bandwidth(rows, case)
        for row in rows:
            verdict = f" (target {row.target}: {row.verdict})" if row.targets else ""
            print(f"    {row.measure}: {row.show(row.value)}{verdict}\n        {row.detail}")
            missed += row.verdict.startswith("missed")
        if not args.no_save:
            results.save(folder, machine, suite, case, rows)
            results.render(folder)
    print(", ".join(f"{suite} {seconds:.0f} s" for suite, seconds in spent.items()))
    outcome = "built" if args.build else f"{missed} targets missed"
    print(f"{outcome} in {time.perf_counter() - start:.0f} s")
    for label in failed:
        print(f"failed: {label}", file=sys.stderr)
    return 1 if failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parser().parse_args(argv))
    except BenchError as error:
        print(f"perf: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
