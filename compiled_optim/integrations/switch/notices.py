"""Says on standard error, once for each class of optimizer, whether it was switched."""

import os
import sys
from contextlib import suppress

from .environment import RUN_VARIABLE
from .status import profiler

# The name of each class that has had a notice, with that notice's topic.
_printed: set[tuple[str, str]] = set()
# `boot/sitecustomize.py` reads this at exit.
has_switched = False


def public_name(cls: type) -> str:
    """The name by which a user knows the class, such as "torch.optim.AdamW" or "timm.Lamb"."""
    if f"{cls.__module__}.".startswith("torch.optim."):
        return f"torch.optim.{cls.__name__}"
    package = cls.__module__.partition(".")[0]
    if package in ("__main__", "__mp_main__"):
        return cls.__name__
    return f"{package}.{cls.__name__}"


def switched(
    cls: type, torch_class: type, options: dict[str, object], rounds_at_random: bool
) -> None:
    _tell_run_command()
    text = f"is switched to compiled_optim.{torch_class.__name__}"
    if options:
        text += " with " + ", ".join(f"{name}={value!r}" for name, value in options.items())
    if rounds_at_random:
        text += '; its 16-bit weights are rounded at random, unless the precision is "native"'
    _print_once(cls, "random" if rounds_at_random else "switched", text)


def not_switched(cls: type, reason: object) -> None:
    one_line = " ".join(str(reason).split())
    _print_once(cls, "not switched", f"is not switched: {one_line}")


def forget() -> None:
    _printed.clear()


def _tell_run_command() -> None:
    """Keep `compiled-optim run` from saying that nothing was switched. See `RUN_VARIABLE`."""
    global has_switched
    first_process, _, file = os.environ.get(RUN_VARIABLE, "").partition(" ")
    if file and first_process != str(os.getpid()) and not has_switched:
        with suppress(OSError):  # another process has created it already
            open(file, "x").close()
    has_switched = True


def _print_once(cls: type, topic: str, text: str) -> None:
    # Classes are told apart by name, since some frameworks make a new one for each optimizer.
    name = public_name(cls)
    is_profiled = profiler.take_step is not None  # the profiler's report says it instead
    if is_profiled or (name, topic) in _printed:
        return
    _printed.add((name, topic))
    with suppress(AttributeError, OSError, ValueError):  # the script may have closed the stream
        # A single write keeps the lines of several ranks from mixing.
        sys.stderr.write(f"compiled_optim: {name} {text}\n")
