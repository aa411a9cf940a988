"""Reading the labels that users give."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._errors import InvalidError
from .._protocol.checks import text

Labels = str | Iterable[str]


def words(labels: Labels, what: str = "a label") -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [text(what, labels)]
    return [text(what, label) for label in labels]


def alternatives(labels: Labels | Iterable[Iterable[str]]) -> list[list[str]]:
    """Takes one label, one set of them, or a list of sets."""
    listed: list[Any] = (
        list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    )
    if all(isinstance(one, str) for one in listed):
        return [listed] if listed else []
    if any(isinstance(one, str) for one in listed):
        raise InvalidError(
            "labels must be a list of labels, or a list of alternative lists, and not a mixture"
        )
    return [words(one) for one in listed]
