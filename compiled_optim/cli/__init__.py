"""The `compiled-optim` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from compiled_optim.bench.errors import BenchError
from compiled_optim.cli.console import make_console
from compiled_optim.cli.errors import UsageError

COMMANDS = {
    "train": "train a small transformer on text and compare optimizers on it",
    "profile": "measure the optimizers of a training script and what switching would gain",
    "bench": "compare optimizers on named shape sets or on your model",
    "doctor": "check that this machine compiles the optimizers and gets the right numbers",
    "cache": "list, clear or fill the store of built kernels",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compiled-optim", description="Measure, compare and check PyTorch optimizers."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        module = import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return args.run(args)
    except (UsageError, BenchError) as error:
        make_console(stderr=True).print(f"compiled-optim: error: {error}", soft_wrap=True)
        return 2
    except KeyboardInterrupt:
        return 130
