"""The error that a user can put right."""


class UsageError(ValueError):
    """gradsan cannot do its job with this input. The command prints the message and ends with status 2."""
