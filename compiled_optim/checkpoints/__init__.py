"""The checkpoint format: what is saved, and how it is checked and loaded."""

from .checking import Checked, check, check_outline
from .formats import FORMAT_VERSION, VERSION_KEY, saved_group
from .loading import load

__all__ = [
    "FORMAT_VERSION",
    "VERSION_KEY",
    "Checked",
    "check",
    "check_outline",
    "load",
    "saved_group",
]
