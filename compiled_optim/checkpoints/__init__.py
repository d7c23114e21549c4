"""The checkpoint format: what is saved, and how it is checked and loaded."""

from .checking import Checked, check, check_outline
from .formats import FORMAT_VERSION, VERSION_KEY, saved_group
from .loading import load
from .other_codes import TableCodes, has_format_1

__all__ = [
    "FORMAT_VERSION",
    "VERSION_KEY",
    "Checked",
    "TableCodes",
    "check",
    "check_outline",
    "has_format_1",
    "load",
    "saved_group",
]
