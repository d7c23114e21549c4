"""`python -m perf.convergence`: make the runs that are still missing, and print the tables."""

import argparse
import gc
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from perf.convergence import race, record
from perf.convergence.tasks import BITS, OPTIONS, SEEDS, TASKS, Run, train

RESULTS = Path(__file__).parents[1] / "results"


def _part(text: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected K/N with 1 <= K <= N, not {text!r}")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m perf.convergence",
        description="Compare the final loss with 16-bit and 8-bit state with that of float32. "
        "On two cores, run --part 1/2 and --part 2/2 together, each with OMP_NUM_THREADS=1.",
    )
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=TASKS)
    add("--optimizers", nargs="+", choices=OPTIONS, default=OPTIONS)
    add("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    add("--bits", nargs="+", type=int, choices=BITS, default=BITS)
    add("--part", type=_part, default="1/1", metavar="K/N", help="every Nth run, from the Kth")
    add("--out", type=Path, default=RESULTS, help="the results' folder (default: perf/results)")
    add("--render", action="store_true", help="only rewrite the tables from the JSON")
    add("--race", action="store_true", help="race the matrix optimizers against AdamW instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.race:
        print(race.main(args.out))
        return 0
    chosen = itertools.product(args.tasks, args.optimizers, args.seeds, args.bits)
    runs = [] if args.render else [Run(*fields) for fields in chosen][args.part]
    for run in sorted(runs, key=lambda run: run.seed):  # a run that is cut short has whole seeds
        if run not in record.load(args.out):
            gc.collect()
            result = train(run)
            record.save(args.out, run, result)
            label = f"{run.task}, {run.optimizer}, seed {run.seed}, {run.bits} bits"
            print(f"{label}: loss {result['loss']:.4f} in {result['seconds']:.0f} s", flush=True)
    if not record.load(args.out):
        print(f"perf: error: there are no runs in {args.out}", file=sys.stderr)
        return 2
    print(record.render(args.out))
    return 0


if __name__ == "__main__":
    sys.exit(main())
