class UsageError(Exception):
    """Input that a command cannot work with: shown as a message, with exit code 2."""
