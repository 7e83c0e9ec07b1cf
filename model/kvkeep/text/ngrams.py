"""Finds where a stream's newest tokens have occurred before."""

from array import array

SHORTEST_MATCH, LONG_MATCH = 4, 10  # tokens at the stream's end that must have occurred before
FURTHEST_BACK = 1 << 18  # tokens searched, which bounds the time of a search


def after_last_match(text: bytes | bytearray, ending: "array[int]", end: int) -> int:
    """Return the index of the token after the last occurrence of `ending` in the first `end` tokens of `text`, or 0.

    `text` is an array of tokens as bytes, which Python searches quickly.
    """
    wanted, size = ending.tobytes(), ending.itemsize
    end *= size
    while (at := text.rfind(wanted, 0, end)) > 0 and at % size:  # it began in the middle of a token
        end = at + len(wanted) - 1
    return (at + len(wanted)) // size if at >= 0 else 0
