"""`compiled-optim profile`: runs a script under the profiler and prints the report."""

import argparse
import json
import shlex
from pathlib import Path

from compiled_optim.tool.profiler import Report, profile
from compiled_optim.tool.profiler.advice import conclusion, remarks

from .arguments import at_least, require_writable
from .console import make_console, make_table
from .errors import UsageError
from .script import main_of_file, main_of_module, run_script
from .streams import kept_streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args]"
    # An abbreviation could claim one of the script's own options.
    parser.allow_abbrev = False
    parser.add_argument("--steps", type=at_least(1), metavar="N", help="stop after N steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write a Chrome trace of five iterations"
    )
    parser.add_argument("--no-compare", action="store_true", help="only measure; never switch")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a Python file or module, and the arguments for it"
    )


def run(args: argparse.Namespace) -> int:
    argv = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not argv:
        raise UsageError("name a script: compiled-optim profile [options] script.py [args]")
    main = main_of_module(argv[0]) if args.is_module else main_of_file(argv[0])
    for path in (args.json, args.trace):
        if path is not None:
            require_writable(path)

    exit_code = 0
    with kept_streams() as reclaim_streams:
        with profile(steps=args.steps, trace=args.trace, compare=not args.no_compare) as report:
            exit_code = run_script(main, argv)
        reclaim_streams()
        target = ["-m", *argv] if args.is_module else argv
        report.replacement = shlex.join(["compiled-optim", "run", *target])
        if args.json:
            args.json.write_text(json.dumps(report.to_dict() | {"exit_code": exit_code}, indent=2))
        if report.optimizers or exit_code == 0:
            print_report(report)
    return exit_code


def print_report(report: Report) -> None:
    console = make_console()
    if not report.optimizers:
        console.print(
            "No optimizer took a step. The profiler sees step() of any torch.optim.Optimizer, "
            "but not child processes or the replays of a CUDA graph."
        )
        return
    table = make_table(console, "optimizer", *report.optimizers[0].figures())
    for entry in report.optimizers:
        table.add_row(entry.title, *entry.figures().values())
    console.print()
    console.print(table)
    console.print("", *remarks(report), sep="\n", soft_wrap=True)
    if lines := conclusion(report):
        console.print(f"\n{lines[0]}", style="bold", soft_wrap=True)
        console.print(*lines[1:], sep="\n", soft_wrap=True)
