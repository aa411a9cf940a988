"""A job's secrets, which nothing here may print."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import final

from .._errors import InvalidError
from .._protocol import checks

_WINDOW = 8  # as the worker's filter has it


@final
class Secrets(Mapping[str, str]):
    """A mapping whose repr has only the names."""

    def __init__(self, pairs: Iterable[tuple[str, ...]]) -> None:
        self._values = {pair[0]: pair[1] for pair in pairs}

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<secrets {list(self._values)}>"


def pairs(secrets: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """Returns the secrets as a frame has them."""
    if secrets is None:
        return []
    if not isinstance(secrets, Mapping):
        raise InvalidError(f"secrets must be a mapping of names to values, not {type(secrets).__name__}")
    for name, value in secrets.items():
        checks.text("a secret's name", name)
        checks.text(f"secret {name!r}", value)
        if value.encode(errors="replace").decode() != value:
            raise InvalidError(f"secret {name!r} is not valid Unicode")
    return sorted(secrets.items())


def hide(text: str, secrets: Mapping[str, str]) -> str:
    """Replaces every run of 8 characters of a secret, and a shorter secret wherever it is whole."""
    hidden: set[int] = set()
    for value in map(str.strip, secrets.values()):
        length = min(len(value), _WINDOW)
        parts = {value[i : i + length] for i in range(len(value) - length + 1)}
        for i in range(len(text)):
            if text[i : i + length] in parts:
                hidden.update(range(i, i + length))
    return "".join(c if i not in hidden else "" if i - 1 in hidden else "***" for i, c in enumerate(text))
