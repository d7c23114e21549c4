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
    """An import hook that calls `enable` as soon as torch.optim has been imported."""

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
    if os.getpid() != process:  # a fork has inherited this handler
        return
    if os.path.exists(file):  # another process has switched an optimizer
        os.remove(file)
        return
    notices = sys.modules.get("compiled_optim.integrations.switch.notices")
    if getattr(notices, "has_switched", False):
        return
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.flush()
    # This bypasses `sys.stderr`, which the script may have replaced or closed.
    with suppress(OSError):
        os.write(2, b"compiled_optim: nothing was switched, as no optimizer took our step\n")


def _watch_the_run() -> None:
    """In the first process of a run, prepare its last notice. See `environment.RUN_VARIABLE`."""
    first_process, _, file = os.environ["COMPILED_OPTIM_RUN"].partition(" ")
    if first_process in ("", str(os.getpid())):
        # `tempfile` would settle on a folder before the script has had a chance to choose one.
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
    # This module hides any sitecustomize of the system or the user, so run that one too.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        __import__(__name__)


_start()
