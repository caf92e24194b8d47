"""Cut a long text so that its pieces give the ids of the whole.

A tokenizer needs about 50 bytes of memory for each character that it is given at once. A piece is encoded
after the last characters of the piece before, whose ids are then dropped, so that a tokenizer that puts
a space before each text does not put one at the cut.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

Encode = Callable[[str], list[int]]

CONTEXT_CHARS = 128
#: The contexts that a cut is tried with are this much longer. In a run such as "ababab", where a token
#: starts depends on where the run does, and one of these shifts it by one period.
_SHIFTS = (0, 1, 2, 4, 8, 16, 32)
_SEARCHED_CHARS, _TRIES = 1 << 13, 8
#: Likely ends of a token, the best kind first.
_PLACES = [re.compile(pattern) for pattern in (r"(?<=\S)\s", r"(?<=\w)[^\w\s]", r"(?<=\S)\S")]


def find_cut(encode: Encode, text: str, start: int) -> int | None:
    """A position from `start` on that no token spans, and where the text after it changes no token before."""
    start = max(start, CONTEXT_CHARS + _SHIFTS[-1])
    end = min(start + _SEARCHED_CHARS, len(text) - CONTEXT_CHARS)
    for pattern in _PLACES:
        for match in islice(pattern.finditer(text, start, end), _TRIES):
            if _is_safe(encode, text, match.start()):
                return match.start()
    return None


def pieces(encode: Encode, text: str, chars: int) -> Iterator[tuple[str, int]]:
    """Each piece of about `chars` characters with its context before it, and the length of that context."""
    start = context = 0
    for near in range(chars, len(text) - chars // 2, chars):
        if near > start and (cut := find_cut(encode, text, near)):
            yield text[start - context : cut], context
            start, context = cut, CONTEXT_CHARS
    yield text[start - context :], context


def _is_safe(encode: Encode, text: str, cut: int) -> bool:
    expected = None
    for shift in _SHIFTS:
        start = cut - CONTEXT_CHARS - shift
        before, around = encode(text[start:cut]), encode(text[start : cut + CONTEXT_CHARS])
        after = around[len(before) :]
        if not after or around[: len(before)] != before or after != (expected or after):
            return False
        expected = after
    return True
