"""Describes an error for the log without any of the user's text.

An error's message may quote a request, a stored session or a library's complaint about either. So nothing is searched
for and removed. Instead, only the phrases that are written in kvkeep's own source code are kept.
"""

import functools
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType

from kvkeep.errors import LimitError, ModelError
from kvkeep_server.store.base import StoreError

LEFT_OUT = "..."
SHORTEST_PHRASE = 10  # characters. Shorter ones, such as " and ", would be found in the user's text too.
SEARCHED_CHARACTERS = 1000
# The messages of these errors hold sizes and the operator's own files, and never any part of a request.
SAFE_ERRORS = LimitError, ModelError, StoreError, OSError
# The modules that can refuse a request.
SOURCES = re.compile(r"kvkeep_server\.|kvkeep\.(errors|text|policies|chat|recall|engine|session)")


def reason_for(error: BaseException) -> str:
    """Return as much of the error's message as the log may hold."""
    return str(error) if isinstance(error, SAFE_ERRORS) else own_words(str(error))


def own_words(message: str) -> str:
    """Return the message with LEFT_OUT in place of everything that is not a phrase of kvkeep's source code."""
    message, parts, done = message[:SEARCHED_CHARACTERS], [], 0
    found = sorted((message.find(phrase), -len(phrase)) for phrase in _own_phrases() if phrase in message)
    for start, minus_length in found:
        if (end := start - minus_length) > done:
            gap = message[done:start]
            parts += [gap if gap in ("", "; ", ": ") else LEFT_OUT, message[max(start, done) : end]]
            done = end
    return "".join(parts) + LEFT_OUT * (done < len(message))


def is_own_name(name: str) -> bool:
    """Whether kvkeep's source code has this very string, as it has the name of each field of a request."""
    return name in own_strings()


def traceback_of(error: BaseException) -> str:
    """Return the tracebacks of an error and its causes, oldest first, with `reason_for` in place of each message."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    blocks = [
        "".join(traceback.format_tb(each.__traceback__)) + f"{type(each).__name__}: {reason_for(each)}"
        for each in reversed(chain)
    ]
    return "\n".join(f"Traceback (most recent call last):\n{block}" for block in blocks)


@functools.cache
def own_strings() -> frozenset[str]:
    """Return the string literals of the modules in SOURCES. Call it first when the server has imported them all."""
    modules = {name: module for name, module in sys.modules.copy().items() if SOURCES.match(name)}
    readers = {name: getattr(module.__loader__, "get_code", None) for name, module in modules.items()}
    return frozenset(text for name, read in readers.items() if read for text in _literals(read(name)))


@functools.cache
def _own_phrases() -> list[str]:
    return [text for text in own_strings() if len(text) >= SHORTEST_PHRASE and " " in text and "\n" not in text]


def _literals(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _literals(each)
