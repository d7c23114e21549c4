"""The format that is written, and the way to it from each earlier one."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from compiled_optim.engine.groups import Group

FORMAT_VERSION = 2
VERSION_KEY = "format_version"


def upgrade(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The checkpoint in today's format, before anything else reads it. The original stays as it is.

    A new format adds its step here, under `if version < ...`. One with no version is format 1.
    Format 2 changed only 8-bit state, whose keys tell the two apart: see `other_codes`.
    """
    version = max((_version(group) for group in checkpoint["param_groups"]), default=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has {VERSION_KEY} {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade compiled_optim"
        )
    # Format 1 says "native" for that choice and for what was the default, so it says nothing.
    groups = [
        {key: value for key, value in group.items() if key != "precision" or value != "native"}
        for group in checkpoint["param_groups"]
    ]
    return {**checkpoint, "param_groups": groups}


def _version(group: Group) -> int:
    if not isinstance(version := group.get(VERSION_KEY, 1), Integral):
        raise ValueError(f"its {VERSION_KEY} is not a whole number: {version!r}")
    return int(version)
