import argparse
import gc
import json
import shlex
from pathlib import Path

from compiled_optim.cli.arguments import at_least, require_writable
from compiled_optim.cli.console import make_console, make_table, progress
from compiled_optim.cli.errors import UsageError
from compiled_optim.cli.script import file_program, module_program, run_script
from compiled_optim.cli.streams import kept_streams
from compiled_optim.profiler.compare import add_comparisons
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.report import Report
from compiled_optim.profiler.session import recording

INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args]"
    # An abbreviation could claim one of the script's own options.
    parser.allow_abbrev = False
    parser.add_argument("--steps", type=at_least(1), metavar="N", help="stop after N steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write a Chrome trace of five iterations"
    )
    parser.add_argument("--no-compare", action="store_true", help="don't time any alternatives")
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
    program = module_program(argv[0]) if args.is_module else file_program(argv[0])
    for path in filter(None, (args.json, args.trace)):
        require_writable(path)

    report, exit_code = Report(), 0
    with kept_streams() as reclaim_streams:
        with recording(report, args.steps, args.trace) as records:
            exit_code = run_script(program, argv)
        reclaim_streams()
        command = shlex.join(["compiled-optim", "run", *["-m"] * args.is_module, *argv])
        _conclude(args, report, records, exit_code, command)
    return exit_code


def _conclude(
    args: argparse.Namespace, report: Report, records: list[Record], exit_code: int, command: str
) -> None:
    if records and exit_code in (0, INTERRUPTED) and not args.no_compare:
        gc.collect()  # frees the script's model before scratch tensors are made
        with progress() as show:
            add_comparisons(
                report.optimizers,
                records,
                command,
                lambda name: show(f"measuring the equivalent of {name}"),
            )

    if args.json:
        args.json.write_text(json.dumps(report.to_dict() | {"exit_code": exit_code}, indent=2))
    if records or exit_code == 0:
        print_report(report)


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
        table.add_row(entry.name, *entry.figures().values())
    console.print()
    console.print(table)
    for heading, advice in report.advice():
        console.print(f"\n{heading}", style="bold")
        console.print(*(f"  {line}" for line in advice), sep="\n", soft_wrap=True)
    console.print("", *report.notes(), sep="\n", soft_wrap=True)
