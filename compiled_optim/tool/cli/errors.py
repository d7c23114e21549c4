"""The error that a command reports with exit code 2."""


class UsageError(Exception):
    """Input that a command cannot work with: shown as a message, with exit code 2."""
