"""Measurements that cannot be made as asked."""

from collections.abc import Collection


class BenchError(Exception):
    """A request that cannot be measured; the message is written for the user."""


def require_known(kind: str, name: str, valid: Collection[str]) -> None:
    if name not in valid:
        raise BenchError(f"unknown {kind} {name!r}; choose from {', '.join(valid)}")
