"""Says on standard error, once for each kind of optimizer, what has become of it."""

import os
import sys
from contextlib import suppress

from .options import RUN_VARIABLE

_said: set[tuple[str, str]] = set()
has_switched = False
# `profile` says it all in its report.
is_quiet = False


def public_name(cls: type) -> str:
    if f"{cls.__module__}.".startswith("torch.optim."):
        return f"torch.optim.{cls.__name__}"
    package = cls.__module__.partition(".")[0]
    return cls.__name__ if package in ("__main__", "__mp_main__") else f"{package}.{cls.__name__}"


def switched(cls: type, torchs: type, options: dict[str, object], is_random: bool) -> None:
    _tell_run()
    spelled = ", ".join(f"{name}={value!r}" for name, value in options.items())
    text = f"is switched to compiled_optim.{torchs.__name__}"
    if options:
        text += f" with {spelled}"
    if is_random:
        text += '; its 16-bit weights are rounded at random, unless the precision is "native"'
    _say(cls, "random" if is_random else "switched", text)


def stays(cls: type, reason: object) -> None:
    _say(cls, "stays", f"is not switched: {' '.join(str(reason).split())}")


def forget() -> None:
    _said.clear()


def _tell_run() -> None:
    global has_switched
    owner, _, file = os.environ.get(RUN_VARIABLE, "").partition(" ")
    if file and owner != str(os.getpid()) and not has_switched:
        with suppress(OSError):  # another process has come first
            open(file, "x").close()
    has_switched = True


def _say(cls: type, topic: str, text: str) -> None:
    # By name, since some frameworks make a new class for each optimizer.
    if (key := (public_name(cls), topic)) not in _said and not is_quiet:
        _said.add(key)
        _write(f"{public_name(cls)} {text}")


def _write(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # the script may have closed it
        # In one write, so that the lines of several ranks do not mix.
        sys.stderr.write(f"compiled_optim: {text}\n")
