"""Checks of the arguments that go into frames."""

from __future__ import annotations

import operator
import re
from typing import Any

from .._errors import InvalidError
from . import frames

# The form of W3C Trace Context. A version after 00 may add fields.
_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?P<trace>[0-9a-f]{32})-(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})"
    r"(?P<more>-.*)?",
    re.DOTALL,
)


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidError(f"{what} must be a str, not {type(value).__name__}")
    return value


def traceparent(value: object) -> str:
    """Checks a W3C traceparent, and returns it in version 00. The empty string stands for none."""
    given = text("the traceparent", value)
    if not given:
        return given
    parts = _TRACEPARENT.fullmatch(given)
    if not parts or (parts["version"] == "00" and parts["more"]):
        why = (
            "it must be 00, a trace id of 32 digits, a span id of 16 and flags of 2, "
            "in lowercase hexadecimal and joined by hyphens"
        )
    elif not parts["trace"].strip("0"):
        why = "its trace id is zero"
    elif not parts["span"].strip("0"):
        why = "its span id is zero"
    else:
        return "00" + given[2 : parts.end("flags")]
    raise InvalidError(f"the traceparent {given[:80]!r} is malformed: {why}")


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
