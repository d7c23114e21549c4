"""Python runs this as it starts, in each process under `compiled-optim run` or `enable`.

It calls `enable` once the process has imported torch.optim, so a script still sets up its
environment before torch reads it.
"""

import atexit
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any


class _AfterTorchOptim:
    def __init__(self, options: str) -> None:
        self.options = options

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch.optim" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_enable(module: object) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self.enable()

            spec.loader.exec_module = execute_and_enable
        return spec

    def enable(self) -> None:
        import json

        try:
            from compiled_optim.integrations.switch import enable
        except ImportError as error:
            sys.stderr.write(f"compiled_optim: nothing is switched in {sys.executable}: {error}\n")
        else:
            enable(**json.loads(self.options))


def _say_if_nothing_was_switched(process: int, file: str) -> None:
    if os.getpid() != process:  # a fork
        return
    if os.path.exists(file):
        os.remove(file)
    elif not getattr(
        sys.modules.get("compiled_optim.integrations.switch.notices"), "has_switched", False
    ):
        # Not through `sys.stderr`, which the script may have replaced or closed.
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.flush()
        with suppress(OSError):
            os.write(2, b"compiled_optim: nothing was switched, as no optimizer took our step\n")


def _watch_the_run() -> None:
    """See `RUN_VARIABLE` in options.py."""
    owner, _, file = os.environ["COMPILED_OPTIM_RUN"].partition(" ")
    if owner in ("", str(os.getpid())):
        # Not `tempfile`, which would fix its folder before the script has chosen one.
        folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
        file = file or os.path.abspath(f"{folder}/compiled-optim-{os.urandom(8).hex()}")
        os.environ["COMPILED_OPTIM_RUN"] = f"{os.getpid()} {file}"
        atexit.register(_say_if_nothing_was_switched, os.getpid(), file)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if "COMPILED_OPTIM_ENABLE" in os.environ:
        sys.meta_path.insert(0, _AfterTorchOptim(os.environ["COMPILED_OPTIM_ENABLE"]))
    if "COMPILED_OPTIM_RUN" in os.environ:
        _watch_the_run()
    # This module has taken the place of any that the system or the user has.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        __import__(__name__)


_start()
