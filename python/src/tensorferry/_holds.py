"""Holds on the arena, which last for as long as something in this process may touch it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _wire
from ._link import Link
from ._segments import Source

if TYPE_CHECKING:
    from ._connection import Connection

#: In place of a position: all of the tensors.
ALL = -1


class Hold:
    """The worker's hold on one delivery, for this process.

    A tensor is given back once its pass no longer offers it and no object that
    was tracked for it is alive. Objects die in any thread and in the middle of
    anything, so nothing here takes a lock; every message is safe to repeat, and
    so is a flush that KeyboardInterrupt cut short.
    """

    def __init__(
        self, connection: Connection, delivery: int, count: int, source: Source, shipment: int
    ) -> None:
        self.connection = connection
        self.delivery, self.count, self.shipment = delivery, count, shipment
        self.source: Source | None = source
        self.link = connection.link  # on which it is held
        self.offered = True
        self.withdrawn: set[int] = set()  # positions that are not offered, while others are
        self.released: frozenset[int] = frozenset()
        self.last_word: bytes | None = None  # sent in place of the release
        self._alive: dict[int, tuple[weakref.ref[object], int]] = {}
        self._flush_is_due = False
        self.link.users.add(self)
        connection.holds[delivery] = self

    def track(self, user: object, position: int) -> bool:
        """Keeps a tensor for as long as user lives. Reports whether it is still offered."""
        ref = weakref.ref(user, self._collected)
        self._alive[id(ref)] = ref, position
        return self.offered and position not in self.withdrawn

    def track_each(self, users: Iterable[object]) -> bool:
        """track for every tensor in order. Reports whether all are still offered."""
        refs = list(map(weakref.ref, users, itertools.repeat(self._collected)))
        self._alive.update(zip(map(id, refs), zip(refs, itertools.count()), strict=False))
        return self.offered and not self.withdrawn

    def _collected(self, ref: weakref.ref[object]) -> None:
        self._alive.pop(id(ref), None)
        if not self.offered and not self._alive:
            self.flush()
        elif (self.withdrawn or not self.offered) and not self._flush_is_due:
            self._flush_is_due = True  # views tend to die together, so let others join
            self.connection.loop.soon(self.flush)

    def mend(self) -> None:
        """Gives back what an interrupted finalizer did not."""
        if not self.offered and all(ref() is None for ref, _ in self._alive.copy().values()):
            self._alive.clear()
            self.flush()

    def withdraw(self, positions: Iterable[int] | None, first: bytes = b"") -> None:
        """Stops offering some tensors, or all. The frames in first go ahead of the release."""
        if positions is None:
            self.offered = False
        else:
            self.withdrawn.update(positions)
        self.flush(first)

    def flush(self, first: bytes = b"") -> None:
        self._flush_is_due = False
        home, frame = self.connection.link, b""
        # What is offered is read first: an object tracked after that is refused.
        unwanted = set(self.withdrawn) if self.offered else None
        alive = self._alive.copy()
        spent = unwanted is None and not alive
        if spent:
            self.source = None
            if self.delivery in self.connection.holds:
                frame = self.last_word or _wire.encode(_wire.RELEASE, self.delivery)
        elif self.last_word is None:
            used = {position for _, position in alive.values()}
            free = (set(range(self.count)) if unwanted is None else unwanted) - used - self.released
            if free and ALL not in used:
                self.released |= free
                frame = _wire.encode(_wire.RELEASE, self.delivery, sorted(free))
        link = self.link
        if link is home:
            first, frame = first + frame, b""
        if first:
            home.post(first)
        if frame:
            link.post(frame)
        if spent:
            home.leave(self)
            link.leave(self)
            self.connection.holds.pop(self.delivery, None)

    def move(self, link: Link, source: Source) -> None:
        """Asks the owner of the bytes to hold them on link. It answers with a Reply."""
        released = self.released
        request = self.delivery, source.generation, source.id, self.shipment, self.delivery, sorted(released)
        link.users.add(self)
        link.post(_wire.encode(_wire.ADOPT, *request))
        self.link = link
        # Whatever was released meanwhile went to the old link.
        if self.source is None:
            link.post(_wire.encode(_wire.RELEASE, self.delivery))
            link.leave(self)
        elif self.released != released:
            link.post(_wire.encode(_wire.RELEASE, self.delivery, sorted(self.released)))
