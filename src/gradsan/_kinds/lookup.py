"""Find PyTorch's messages from what a user has pasted: a whole traceback, or a few words from the middle of one."""

from __future__ import annotations

import re
from itertools import pairwise

from gradsan._model.errors import Error, error_in

# Of the text's pairs of neighbouring words, a message must have this share. The rest may be shapes and names.
_LEAST_SHARE = 0.5


def errors_like(text: str) -> list[Error]:
    """Those that fit best, which are several if the words are common to them."""
    if (error := error_in(" ".join(text.split()))) is not None:
        return [error]
    shares = {error: max(_share(text, wording) for wording in error.value.texts) for error in Error}
    best = max(shares.values())
    return [error for error, share in shares.items() if share == best >= _LEAST_SHARE]


def _share(text: str, wording: str) -> float:
    asked, known = _words(text), _words(wording)
    if len(asked) < 2:
        return float(bool(asked) and asked[0] in known)
    pairs = set(pairwise(asked))
    return len(pairs.intersection(pairwise(known))) / len(pairs)


def _words(text: str) -> list[str]:
    """Numbers vary from one program to the next, and are left out."""
    return re.findall(r"[a-z]\w*", text.lower())
