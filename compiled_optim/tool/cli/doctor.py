"""`compiled-optim doctor`: checks that this machine compiles and gets the right results."""

import argparse
import platform

import torch
from rich.text import Text

from compiled_optim.tool.bench.machine import find_device

from .arguments import add_device_option
from .checks import CheckFailed, checks_for
from .console import make_console, make_table, progress

STYLES = {"ok": "green", "FAILED": "bold red", "skipped": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    rows = run_checks(device)
    if device.type != "cuda":
        reason = "not needed on a CPU" if torch.cuda.is_available() else "torch sees no CUDA device"
        rows += [("Triton", "skipped", reason), ("CUDA graph capture", "skipped", reason)]

    console = make_console()
    console.print(f"Python {platform.python_version()}, torch {torch.__version__}, on {device}\n")
    table = make_table(console, "check", "result", "detail", left=3)
    for name, result, detail in rows:
        table.add_row(name, Text(result, STYLES[result]), detail)
    console.print(table)
    failed = [name for name, result, _ in rows if result == "FAILED"]
    console.print(f"Failed: {', '.join(failed)}." if failed else "All checks passed.")
    return 1 if failed else 0


def run_checks(device: torch.device) -> list[tuple[str, str, str]]:
    """Each check's name, result and detail. Each needs the ones before it to have passed."""
    checks = list(checks_for(device))
    rows = []
    with progress(len(checks)) as show:
        for name, check in checks:
            show(f"checking: {name}")
            try:
                rows.append((name, "ok", check()))
            except CheckFailed as failure:
                rows.append((name, "FAILED", str(failure)))
                break
            except Exception as error:
                rows.append((name, "FAILED", f"{type(error).__name__}: {error}"))
                break
            show("", 1, log=False)
    return rows + [(name, "skipped", "an earlier check failed") for name, _ in checks[len(rows) :]]
