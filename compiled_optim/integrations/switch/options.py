"""The options that `enable` and `compiled-optim run` give to all optimizers of a script."""

from typing import Any

CHOICES: dict[str, tuple[Any, ...]] = {
    "state_bits": (32, 16, 8),
    "precision": ("native", "stochastic", "master", "master24"),
    "compile": (True, False, "background"),
}


def checked_options(background: bool, **given: Any) -> dict[str, Any]:
    """Check the options that are not None, and return them as keywords for an optimizer."""
    options = {name: value for name, value in given.items() if value is not None}
    if background:
        options.setdefault("compile", "background")
        if options["compile"] != "background":
            raise ValueError(f"background=True contradicts compile={options['compile']!r}")
    for name, value in options.items():
        # The types are compared too, since 1 == True.
        if not any(value == choice and type(value) is type(choice) for choice in CHOICES[name]):
            raise ValueError(f"{name} must be one of {CHOICES[name]} or None, not {value!r}")
    return options
