"""Entries of tensors that stay for as long as there is room for them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, TypeVar, final, overload

from . import _native
from ._errors import Error, FullError, InvalidError, NoMemoryError, TooLargeError
from ._io.session import Session
from ._pass import Pass
from ._protocol import checks, frames
from ._values import Rows

_Key = TypeVar("_Key", str, bytes, str | bytes)
_MAX_NAME = 4090  # a tensor's limit, less the longest "N/"


def _encoded(keys: Iterable[str | bytes]) -> list[Any]:
    if isinstance(keys, (str, bytes)):
        raise InvalidError("the keys must be a list, and not one key")
    listed = list(keys)
    if len(listed) > frames.MAX_PASSES:
        raise TooLargeError(f"{len(listed)} keys in one call are above the limit of {frames.MAX_PASSES}")
    kinds = set(map(type, listed))
    if kinds == {bytes}:
        return listed
    for kind in kinds:
        if not issubclass(kind, (str, bytes)):
            raise InvalidError(f"a key must be a str or bytes, not {kind.__name__}")
    try:
        return [key.encode() if isinstance(key, str) else key for key in listed]
    except UnicodeEncodeError as error:
        raise InvalidError(f"the key {error.object!r} is not valid Unicode") from None


def _batch(keys: list[Any], entries: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the tensors of some entries as those of one pass."""
    tensors = {}
    for number, entry in enumerate(entries):
        if not (type(entry) is dict or isinstance(entry, Mapping)) or not entry:
            raise InvalidError(f"the entry {keys[number]!r} must map at least one name to a tensor")
        for name, value in entry.items():
            if not isinstance(name, str) or isinstance(value, Rows):
                raise InvalidError(f"the entry {keys[number]!r} must map names to tensors or Blocks")
            if len(name) > _MAX_NAME // 4 and len(name.encode(errors="replace")) > _MAX_NAME:
                raise InvalidError(
                    f"the entry {keys[number]!r} has a name above the limit of {_MAX_NAME} bytes"
                )
            tensors[f"{number}/{name}"] = value
    return tensors


@final
class Entries(Sequence[Pass]):
    """The entries that a get found, each read like a pass. None is evicted until this is closed."""

    def __init__(self, passes: list[Pass]) -> None:
        self._passes = passes

    def __repr__(self) -> str:
        return f"<tensorferry.Entries, {len(self)} of them>"

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    @overload
    def __getitem__(self, index: int) -> Pass: ...
    @overload
    def __getitem__(self, index: slice) -> Entries: ...
    def __getitem__(self, index: int | slice) -> Pass | Entries:
        return Entries(self._passes[index]) if isinstance(index, slice) else self._passes[index]

    def copy_into(self, targets: Iterable[Mapping[str, Any]], *, stream: Any = None) -> None:
        """Is Pass.copy_into for all entries in one batch. targets has a mapping for each entry, in order.
        Any further mappings are ignored, so it may have one for each key that was asked for."""
        if isinstance(targets, Mapping):
            raise InvalidError("the targets must be a list, with one mapping for each entry")
        copies = list(zip(self._passes, targets, strict=False))
        if len(copies) < len(self):
            raise InvalidError(f"there are {len(self)} entries, but only {len(copies)} targets")
        _native.copy_out(copies, stream, False, True)

    def close(self) -> None:
        """Releases the entries. A view keeps its own tensor's bytes for as long as it lives."""
        for one in self._passes:
            one.close()

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@final
class Cache:
    """This host's cache of one name, made by Client.cache. Threads may share it.

    A key is a str or bytes, and a str stands for its UTF-8. Give the keys of a prefix in
    order, head first: its tail is then evicted first. A miss is never an error.
    """

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, checks.text("a cache's name", name)

    def __repr__(self) -> str:
        return f"<tensorferry.Cache {self._name!r}>"

    @property
    def name(self) -> str:
        return self._name

    def put(
        self, entries: Mapping[_Key, Mapping[str, Any]], *, timeout: float | None = None, stream: Any = None
    ) -> int:
        """Copies the entries that this host lacks, in one batch, and returns how many it copied.

        It never waits for room: it evicts, and leaves out the tail of what still does not fit.
        timeout bounds the wait to learn what is lacking. The sources may change once it returns.
        """
        if not isinstance(entries, Mapping):
            raise InvalidError(f"the entries must be a mapping from keys, not {type(entries).__name__}")
        keys = _encoded(entries)
        lacking = self._ask(frames.CACHE_MISSING, keys, timeout)[4] or b""
        names, values = list(compress(entries, lacking)), list(compress(entries.values(), lacking))
        while values:
            try:
                self._send(keys, lacking, _batch(names, values), stream)
                break
            except (FullError, NoMemoryError, TooLargeError):
                del values[len(values) // 2 :]
                end = [i for i, lacks in enumerate(lacking) if lacks][len(values)]
                keys, lacking = keys[:end], lacking[:end]
            except InvalidError as error:
                raise _with_key(error, names) from None
        return len(values)

    def _send(self, keys: list[bytes], sent: bytes, tensors: dict[str, Any], stream: Any) -> None:
        session, put = self._session, _native.encode(frames.CACHE_PUT, self._name, keys, sent)
        session.connection().send(session, 0, True, stream, (), tensors, None, None, None, put)

    def match(self, keys: Iterable[str | bytes], *, timeout: float | None = None) -> int:
        """Returns how many of the leading keys are present, here or on another host, and counts them as used."""
        return int(self._ask(frames.CACHE_MATCH, _encoded(keys), timeout)[3])

    def missing(self, keys: Iterable[_Key], *, timeout: float | None = None) -> list[_Key]:
        """Returns the keys that this host lacks, leading or not. Those are what put would copy."""
        listed: Any = keys if isinstance(keys, (str, bytes)) else list(keys)
        return list(compress(listed, self._ask(frames.CACHE_MISSING, _encoded(listed), timeout)[4] or b""))

    def get(self, keys: Iterable[str | bytes], *, timeout: float | None = None) -> Entries:
        """Returns the leading entries that are present, and holds them until the result is closed.

        It brings those on disk or on another host into this host's memory, and copies no other.
        """
        session, encoded = self._session, _encoded(keys)
        call = session.connection(timeout).call(
            timeout, frames.CACHE_CALL, self._name, frames.CACHE_GET, encoded
        )
        if (call.peek(None) or (None,))[0] == frames.DELIVER:
            return Entries(call.passes(session))
        call.reply()
        return Entries([])

    def clear(self, *, timeout: float | None = None) -> int:
        """Removes this host's entries, and returns how many there were. Their readers keep their views."""
        return int(self._ask(frames.CACHE_CLEAR, [], timeout)[3])

    def _ask(self, verb: int, keys: list[bytes], timeout: float | None) -> frames.Frame:
        return self._session.ask(timeout, frames.CACHE_CALL, self._name, verb, keys)


def _with_key(error: Error, keys: list[Any]) -> Error:
    """Words an error about a batch's tensor "N/name" in the caller's own terms."""
    found = re.match(r"""tensor (['"])(\d+)/""", str(error))
    if found is None:
        return error
    return type(error)(f"entry {keys[int(found[2])]!r}: tensor {found[1]}{str(error)[found.end() :]}")
