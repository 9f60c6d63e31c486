"""The error that a user can put right."""


class UsageError(ValueError):
    """gradsan cannot do its job with this input. The command prints the message and ends with status 2.

    A colon at the end of a line begins an excerpt, such as Python's own account of a syntax error. The command
    keeps the line breaks of an excerpt, and spells out any others, which can only come from the user's text.
    """
