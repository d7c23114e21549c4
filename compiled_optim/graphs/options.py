"""The keywords of `graphed` and `capture_step`."""

from typing import Any, NamedTuple

import torch


class Options(NamedTuple):
    warmup: int
    rehearse: bool
    compile: bool
    strict: bool
    process_group: Any

    def check(self) -> None:
        check_count("warmup", self.warmup)
        group = self.process_group
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group must be a group that this rank is in, not {group!r}")
        for name in ("rehearse", "compile", "strict"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
