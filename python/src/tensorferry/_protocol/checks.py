"""Checks of the arguments that go into frames."""

from __future__ import annotations

import operator
from typing import Any

from .._errors import InvalidError
from . import frames


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidError(f"{what} must be a str, not {type(value).__name__}")
    return value


def reason(words: str) -> str:
    """Cuts words to the length of a reason, and replaces what is not valid Unicode."""
    return words[: frames.MAX_REASON].encode(errors="replace").decode()


def count(what: str, value: Any, least: int = 0, below: int = 1 << 64) -> int:
    """Reads an integer of any type, such as NumPy's or a tensor with one element."""
    try:
        if least <= (number := operator.index(value)) < below:
            return number
    except TypeError:
        pass
    raise InvalidError(f"{what} must be an integer from {least} to {below - 1}, not {value!r}")
