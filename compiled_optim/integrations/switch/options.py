"""The options for a whole script, and how they reach the processes that it starts."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VARIABLE = "COMPILED_OPTIM_ENABLE"
# `run` sets it, empty. The first Python process puts its id and a file's name there, and says at
# exit if nothing was switched. Any other process that switches an optimizer creates that file.
RUN_VARIABLE = "COMPILED_OPTIM_RUN"
CHOICES: dict[str, tuple[Any, ...]] = {
    "state_bits": (32, 16, 8),
    "precision": ("native", "stochastic", "master", "master24"),
    "compile": (True, False, "background"),
}
_BOOT_FOLDER = str(Path(__file__).with_name("boot"))


def keywords(background: bool, **given: Any) -> dict[str, Any]:
    """The optimizers' keywords for the options that are set."""
    options = {name: value for name, value in given.items() if value is not None}
    if background and options.setdefault("compile", "background") != "background":
        raise ValueError(f"background=True contradicts compile={options['compile']!r}")
    for name, value in options.items():
        if not any(value == c and type(value) is type(c) for c in CHOICES[name]):
            raise ValueError(f"{name} must be one of {CHOICES[name]} or None, not {value!r}")
    return options


def variables(options: Mapping[str, Any]) -> dict[str, str]:
    """What makes a new Python process call `enable(**options)` once it imports torch."""
    path = os.environ.get("PYTHONPATH")
    others = [folder for folder in path.split(os.pathsep) if folder != _BOOT_FOLDER] if path else []
    return {VARIABLE: json.dumps(options), "PYTHONPATH": os.pathsep.join([_BOOT_FOLDER, *others])}
