"""How the tables are written."""


def name_set(text: str) -> frozenset[str]:
    """The names, which are set apart by blanks."""
    return frozenset(text.split())
