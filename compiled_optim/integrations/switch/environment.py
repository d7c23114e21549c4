"""The environment variables that turn the switch on in child processes.

`boot/sitecustomize.py` reads them. It cannot import this module, so it repeats their names.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The arguments of `enable`, as JSON.
ENABLE_VARIABLE = "COMPILED_OPTIM_ENABLE"
# Lets `compiled-optim run` say at exit that nothing was switched. The command sets it to "". The
# first Python process replaces that with its id and a file name, and any other process that
# switches an optimizer creates that file.
RUN_VARIABLE = "COMPILED_OPTIM_RUN"
_BOOT_FOLDER = str(Path(__file__).with_name("boot"))


def enabling_variables(options: Mapping[str, Any]) -> dict[str, str]:
    """The variables that make a new Python process call `enable(**options)`."""
    folders = [_BOOT_FOLDER]
    if path := os.environ.get("PYTHONPATH"):
        folders += [folder for folder in path.split(os.pathsep) if folder != _BOOT_FOLDER]
    return {ENABLE_VARIABLE: json.dumps(options), "PYTHONPATH": os.pathsep.join(folders)}


def current_variables() -> dict[str, str | None]:
    """The present values of the variables that `enabling_variables` gives. None means unset."""
    return {name: os.environ.get(name) for name in (ENABLE_VARIABLE, "PYTHONPATH")}


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
