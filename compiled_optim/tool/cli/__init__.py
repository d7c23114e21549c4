"""The `compiled-optim` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from compiled_optim.tool.bench.errors import BenchError

from .errors import UsageError
from .run import separate_options

COMMANDS = {
    "run": "run a training script with its torch.optim optimizers switched to ours",
    "train": "train a small transformer on text and compare optimizers on it",
    "profile": "measure the optimizers of a training script and what switching would gain",
    "bench": "compare optimizers on named shape sets or on your model",
    "doctor": "check that this machine compiles the optimizers and gets the right numbers",
    "cache": "list, clear or fill the store of built kernels",
}


def build_parser(command: str | None) -> argparse.ArgumentParser:
    """Only `command` gets its arguments: the others would import torch for nothing."""
    parser = argparse.ArgumentParser(
        prog="compiled-optim", description="Switch, measure, compare and check PyTorch optimizers."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == command:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = argv[0] if argv else None
    try:
        if command == "run":
            argv = [command, *separate_options(argv[1:])]
        args = build_parser(command).parse_args(argv)
        return args.run(args)
    except (UsageError, BenchError) as error:
        print(f"compiled-optim: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
