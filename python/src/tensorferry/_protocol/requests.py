"""The kind and the fields of the requests for passes."""

from __future__ import annotations

from collections.abc import Iterable

from .._errors import InvalidError
from . import frames
from .checks import count, text


def recv(channel: str, limit: int) -> tuple[int, str, int]:
    return frames.RECV, text("a channel", channel), min(count("the limit", limit, 1), frames.MAX_PASSES)


def fetch(address: str, names: Iterable[str] | None, wait: bool) -> tuple[int, str, list[str], bool]:
    if isinstance(names, str):
        names = [names]
    listed = [text("a tensor's name", name) for name in names or ()]
    if (names is not None and not listed) or len(listed) > frames.MAX_TENSORS:
        raise InvalidError(f"cannot fetch {len(listed)} tensors; pass None for all")
    return frames.FETCH, text("an address", address), listed, bool(wait)
