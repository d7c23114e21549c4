"""The checkpoint format: what is saved, and how it is checked and loaded."""

from .loading import FORMAT_VERSION, VERSION_KEY, load, read_entries, saved_group

__all__ = ["FORMAT_VERSION", "VERSION_KEY", "load", "read_entries", "saved_group"]
