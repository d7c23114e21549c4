"""`compiled-optim cache`: lists, clears or fills the store of built kernels."""

import argparse
import ast
import contextlib
import dataclasses
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any, get_args

import torch

from compiled_optim.compiler.state_recorder import NARROW_FROM
from compiled_optim.core.keywords import Precision
from compiled_optim.devices import CPU
from compiled_optim.engine import native
from compiled_optim.kernels.build_queue import CompileError
from compiled_optim.kernels.store import Store, location, make_private, unpack
from compiled_optim.tool.bench.machine import find_device
from compiled_optim.tool.bench.rules import RULES, BenchRule, find_rule

from .arguments import add_device_option
from .bench import DTYPES
from .console import make_console, make_table, progress
from .errors import UsageError


def _shapes_for_all_kernels() -> list[tuple[int, ...]]:
    """Shapes that between them need every kernel that any model could.

    Kernels depend on the number of dimensions, on those of size one, on whether rows are short or
    a multiple of 16 long, and for narrow state on whether the tensor and its blocks are large.
    """
    matrices = [(rows, columns) for rows in (1, 5, 16) for columns in (1, 3, 7, 16, 31, 64, 65)]
    matrices += CPU.unrolled
    small: list[tuple[int, ...]] = [(1027,), (1040,)]
    for stack in ((), (5,), (5, 3)):
        small += [(*stack, *matrix) for matrix in matrices]
    large = [(NARROW_FROM // math.prod(shape[1:]) + 19, *shape[1:]) for shape in small]
    return [(), (1,), *small, *large, (1, NARROW_FROM), (1, NARROW_FROM + 1)]


SHAPES = _shapes_for_all_kernels()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="show what the store holds (the default)")
    actions.add_parser("clear", help="delete all of it")
    build = actions.add_parser("build", help="build the kernels of some rules, for any model")
    add = build.add_argument
    add("rules", nargs="+", metavar="RULE", help=f"any of {', '.join(RULES)}")
    add_device_option(build)
    add("--dtype", choices=DTYPES, default="float32", help="of the weights (default: float32)")
    add("--precision", choices=get_args(Precision), help="for 16-bit weights (default: stochastic)")
    add("--clip", action="store_true", help="for optimizers with max_grad_norm")
    add(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="another keyword of the optimizer, such as nesterov=True; may be repeated",
    )


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals) or name == "compile":
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE other than compile, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def run(args: argparse.Namespace) -> int:
    folder = location()
    try:
        if args.action == "clear":
            return _clear(folder)
        if args.action == "build":
            return _build(folder, args)
        return _list(folder)
    except OSError as error:
        raise UsageError(f"cannot use the kernel store: {error}") from error


def _entries(folder: Path) -> list[Path]:
    return [file for file in Store(folder).files() if file.suffix in (".zip", ".new")]


def _list(folder: Path) -> int:
    if folder.exists():
        make_private(folder)
    sizes: dict[tuple[str, str], list[int]] = {}
    for file in _entries(folder):
        try:
            meta = unpack(file).meta
            name = str(meta["label"]), str(meta["target"])
        except Exception:
            name = "damaged", ""
        with contextlib.suppress(FileNotFoundError):  # another process may have removed it
            size = file.stat().st_size
            sizes.setdefault(name, []).append(size)
    console = make_console()
    table = make_table(console, "first built for", "target", "entries", "size", left=2)
    for name, own in sorted(sizes.items()):
        table.add_row(*name, str(len(own)), _kibibytes(own))
    everything = [size for own in sizes.values() for size in own]
    table.add_row("total", "", str(len(everything)), _kibibytes(everything))
    console.print(table)
    console.print(f"Folder: {folder}", soft_wrap=True)
    return 0


def _kibibytes(sizes: list[int]) -> str:
    return f"{sum(sizes) / 1024:,.0f} KiB"


def _clear(folder: Path) -> int:
    count = len(_entries(folder))
    for file in Store(folder).files():
        with contextlib.suppress(FileNotFoundError):
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()
    make_console().print(f"Entries deleted from {folder}: {count}", soft_wrap=True)
    return 0


def _build(folder: Path, args: argparse.Namespace) -> int:
    rules = [find_rule(name) for name in args.rules]
    device = find_device(args.device)
    make_private(folder)
    tempfile.TemporaryFile(dir=folder).close()  # fails early if the folder is not writable
    keywords = {"precision": args.precision, "max_grad_norm": 1.0 if args.clip else None}
    keywords |= dict(args.option)
    dtype = getattr(torch, args.dtype)
    errors = make_console(stderr=True)
    try:
        with progress(len(rules)) as show:
            # Constructing them all first lets the worker build several kernels at a time.
            made = [_optimizers(rule, device, dtype, keywords) for rule in rules]
            for rule, optimizers in zip(rules, made, strict=True):
                show(f"building: {rule.name}")
                for optimizer in optimizers:
                    optimizer.prepare()
                show("", 1, log=False)
    except RuntimeError as error:
        errors.print(f"compiled-optim: error: {error.__cause__ or error}", soft_wrap=True)
        return 1
    try:
        native.fetch()
    except CompileError as error:
        errors.print(f"compiled-optim: the tracker was not built: {error}", soft_wrap=True)
    return _list(folder)


def _optimizers(
    rule: BenchRule, device: torch.device, dtype: torch.dtype, keywords: dict[str, Any]
) -> list[Any]:
    """With the class's defaults and with bench's options, each with and without weight decay."""
    variants: list[dict[str, Any]] = [{"lr": 1e-3}, rule.options]
    variants += [own | {"weight_decay": decay} for own in variants for decay in (0.0, 0.01)]
    optimizers = []
    errors = []
    for options in variants:
        params = [
            torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in SHAPES
        ]
        variant = dataclasses.replace(rule, options=options)
        try:
            optimizers.append(variant.optimizer(params, compile=True, **keywords))
        except (TypeError, ValueError) as error:  # nesterov needs momentum; Rprop has no decay
            errors.append(error)
    if not optimizers:
        raise UsageError(f"{rule.name}: {errors[0]}")
    return optimizers
