"""Says on standard error, once for each kind of optimizer, what has become of it."""

import sys
from contextlib import suppress

_said: set[tuple[type, bool]] = set()


def public_name(cls: type) -> str:
    if f"{cls.__module__}.".startswith("torch.optim."):
        return f"torch.optim.{cls.__name__}"
    package = cls.__module__.partition(".")[0]
    return cls.__name__ if package in ("__main__", "__mp_main__") else f"{package}.{cls.__name__}"


def switched(cls: type, options: dict[str, object]) -> None:
    spelled = ", ".join(f"{name}={value!r}" for name, value in options.items())
    ours = f"compiled_optim.{cls.__name__}" + (f" with {spelled}" if options else "")
    _say(cls, True, f"is switched to {ours}")


def stays(cls: type, reason: object) -> None:
    _say(cls, False, f"is not switched: {' '.join(str(reason).split())}")


def forget() -> None:
    _said.clear()


def _say(cls: type, is_switched: bool, text: str) -> None:
    if (cls, is_switched) not in _said:
        _said.add((cls, is_switched))
        with suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            # In one write, so that the lines of several ranks do not mix.
            sys.stderr.write(f"compiled_optim: {public_name(cls)} {text}\n")
