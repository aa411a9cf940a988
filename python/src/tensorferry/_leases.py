"""Space that the worker lends ahead, which saves a small send a round trip."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from . import _wire
from ._link import Link
from ._segments import Segment


@dataclass
class Lease:
    id: int
    segment: Segment
    next: int
    end: int


class Leases:
    def __init__(self, link: Link) -> None:
        self._link = link
        #: Held from taking space to posting its send, so that space is used in
        #: order and is never given back while it is being written.
        self.lock = threading.RLock()
        #: Sends that took the round trip and have no space yet. A later send must not
        #: use a lease meanwhile: it could hold the very space that one of them needs.
        self.unplaced: set[object] = set()
        self._open: list[Lease] = []
        self._last = 0

    def add(self, frame: _wire.Frame, segment: Segment | None) -> None:
        ident, _, offset, size = frame[1:5]
        with self.lock:
            self._last = ident
            if segment is None or offset + size > segment.size:
                self.give_back()  # the client is closing
            else:
                self._open.append(Lease(ident, segment, offset, offset + size))

    def find(self, span: int) -> Lease | None:
        """Returns the first lease with room. Using it gives up those before it."""
        if not self.unplaced:
            for i, lease in enumerate(self._open):
                if lease.end - lease.next >= span:
                    del self._open[:i]
                    return lease
        return None

    def give_back(self) -> None:
        with self.lock:
            self._open.clear()
            self._link.post(_wire.encode(_wire.RETURN, self._last))
