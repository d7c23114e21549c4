"""Replaces this process with Python on the script, in an environment that calls `enable`.

Nothing here may import torch, which the script would then wait for twice.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from compiled_optim.integrations.switch.environment import RUN_VARIABLE, enabling_variables
from compiled_optim.integrations.switch.options import CHOICES, checked_options

from .errors import UsageError

# Python's flags may come in one word, as in -uB. The last may take a value, as in -um or -Werror.
_PYTHONS_FLAGS = re.compile(r"-([bBdEiIOPqRsSuvVx]*)(?:([cmWX])(.*))?", re.DOTALL)
_OUR_OPTIONS_WITH_VALUES = ("--state-bits", "--precision")
_NAME_A_SCRIPT = "name a script: compiled-optim run [options] script.py [args]"


class _Flag(NamedTuple):
    """One of Python's options, with its value."""

    words: list[str]
    # Those of its letters that take no value.
    letters: str
    # Whether it is -c or -m, after which all arguments are the script's.
    is_final: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [options] [python's options] (script.py | -m module | -c code | program) [args]"
    )
    # An abbreviation could claim one of the script's own options.
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--state-bits", type=int, choices=CHOICES["state_bits"], help="for each element of state")
    add("--precision", choices=CHOICES["precision"], help="for bf16 and fp16 weights")
    add("--background", action="store_true", help="step eagerly until the kernels are built")
    add(
        "script",
        nargs=argparse.REMAINDER,
        help="whatever python takes, or a program such as torchrun, and the arguments for it",
    )


def separate_options(argv: Sequence[str]) -> list[str]:
    """Put our options first and "--" after them, or argparse would refuse Python's options."""
    ours, flags, rest = _split(argv)
    pythons = [word for flag in flags for word in flag.words]
    return [*ours, "--", *pythons, *rest]


def run(args: argparse.Namespace) -> int:
    command = command_for(args.script[1:] if args.script[:1] == ["--"] else args.script)
    options = checked_options(args.background, state_bits=args.state_bits, precision=args.precision)
    environment = os.environ | enabling_variables(options) | {RUN_VARIABLE: ""}
    try:
        if sys.platform == "win32":  # there, `exec` does not wait
            return subprocess.call(command, env=environment)
        # Python has set these to be ignored, which a program would inherit.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error


def command_for(argv: list[str]) -> list[str]:
    """The command line that runs `argv`, which names either a script or a program."""
    _, flags, rest = _split(argv)
    if not (flags and flags[-1].is_final):
        if not rest:
            raise UsageError(_NAME_A_SCRIPT)
        if not flags and (program := _program(rest[0])):
            return [program, *rest[1:]]
        if not (rest[0] == "-" or rest[0].endswith(".py") or os.path.exists(rest[0])):
            raise UsageError(f"there is no script or program named {rest[0]}")
    if sys.flags.ignore_environment or any(set(flag.letters) & set("EIS") for flag in flags):
        raise UsageError(
            "python -E, -I and -S skip the sitecustomize module by which a script is switched: "
            "leave them out, or call compiled_optim.enable() in the script"
        )
    return [sys.executable, *_flags_of_this_process(), *argv]


def _split(argv: Sequence[str]) -> tuple[list[str], list[_Flag], list[str]]:
    """Our options, Python's, and the script with its arguments."""
    ours: list[str] = []
    flags: list[_Flag] = []
    rest = list(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if rest[0] == "--":
            return ours, flags, rest[1:]
        if flag := _flag_at_start(rest):
            flags.append(flag)
            del rest[: len(flag.words)]
            if flag.is_final:
                break
        else:
            count = 2 if rest[0] in _OUR_OPTIONS_WITH_VALUES else 1
            ours += rest[:count]
            del rest[:count]
    return ours, flags, rest


def _flag_at_start(argv: list[str]) -> _Flag | None:
    if argv[0] == "--check-hash-based-pycs":
        return _Flag(argv[:2], "", is_final=False)
    if not (match := _PYTHONS_FLAGS.fullmatch(argv[0])):
        return None
    letters, last, value = match.groups()
    count = 2 if last and not value else 1
    if len(argv) < count:
        raise UsageError(_NAME_A_SCRIPT)
    return _Flag(argv[:count], letters, is_final=last in ("c", "m"))


def _program(name: str) -> str | None:
    """The program of that name, unless the name is that of a script for Python."""
    # A folder such as `accelerate` or `python` may lie beside the script.
    program = None if name.endswith((".py", ".pyz")) else shutil.which(name)
    if program and os.path.isfile(name):
        if not os.path.samefile(program, name):
            return None
        with open(name, "rb") as file:
            start = file.read(1024)
        return program if start.startswith(b"#!") or b"\0" in start else None
    return program


def _flags_of_this_process() -> list[str]:
    """Python's options that this process got, such as the -u that torchrun gives."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].endswith("m") and sys.modules["__main__"].__spec__:
        flags[-1] = flags[-1].removesuffix("m")  # the -m that started us, perhaps as in -um
    return [flag for flag in flags if flag != "-"]
