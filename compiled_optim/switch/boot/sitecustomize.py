"""Python runs this as it starts, in each process under `compiled-optim run` or `enable`.

It calls `enable` once the process has imported torch.optim, so a script still sets up its
environment before torch reads it.
"""

import os
import sys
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
            from compiled_optim.switch import enable
        except ImportError as error:
            sys.stderr.write(f"compiled_optim: nothing is switched in {sys.executable}: {error}\n")
        else:
            enable(**json.loads(self.options))


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if "COMPILED_OPTIM_ENABLE" in os.environ:
        sys.meta_path.insert(0, _AfterTorchOptim(os.environ["COMPILED_OPTIM_ENABLE"]))
    # This module has taken the place of any that the system or the user has.
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        __import__(__name__)


_start()
