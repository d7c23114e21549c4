"""Replaces this process with Python on the script, in an environment that calls `enable`.

Nothing here may import torch, which the script would then wait for twice.
"""

import argparse
import os
import shutil
import subprocess
import sys

from compiled_optim.cli.errors import UsageError
from compiled_optim.switch.options import CHOICES, keywords, variables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | program) [args]"
    # An abbreviation could claim one of the script's own options.
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--state-bits", type=int, choices=CHOICES["state_bits"], help="for each element of state")
    add("--precision", choices=CHOICES["precision"], help="for bf16 and fp16 weights")
    add("--background", action="store_true", help="step eagerly until the kernels are built")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "script",
        nargs=argparse.REMAINDER,
        help="a Python file or module, or a program such as torchrun, and the arguments for it",
    )


def run(args: argparse.Namespace) -> int:
    argv = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not argv:
        raise UsageError("name a script: compiled-optim run [options] script.py [args]")
    command = command_for(argv, args.is_module)
    options = keywords(args.background, state_bits=args.state_bits, precision=args.precision)
    environment = os.environ | variables(options)
    try:
        if sys.platform == "win32":  # there, `exec` does not wait
            return subprocess.call(command, env=environment)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error


def command_for(argv: list[str], is_module: bool) -> list[str]:
    name, *arguments = argv
    is_script = is_module or name == "-" or name.endswith(".py") or os.path.exists(name)
    # A folder such as `accelerate` or `python` may lie beside the script.
    if not is_module and not name.endswith((".py", ".pyz")) and (program := shutil.which(name)):
        return [program, *arguments]
    if not is_script:
        raise UsageError(f"there is no script or program named {name}")
    if sys.flags.ignore_environment:
        raise UsageError(
            "python -E and -I ignore PYTHONPATH, by which a script is switched: leave them out, "
            "or call compiled_optim.enable() in the script"
        )
    return [sys.executable, *_pythons_flags(), *["-m"] * is_module, *argv]


def _pythons_flags() -> list[str]:
    """Those that this process got, such as the -u that torchrun gives."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].endswith("m") and sys.modules["__main__"].__spec__:
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]
