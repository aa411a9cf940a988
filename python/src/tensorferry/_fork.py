"""What a forked child must forget.

A child that kept a copy of a socket or a pipe would hide its parent's death, and
one that wrote to it would speak for its parent.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class Inherited(Protocol):
    def disown(self) -> None:
        """Runs in the child: drops what belongs to the parent, and sends nothing."""


#: Held across a fork, and so by whatever a child must not find half done, such as
#: getting a file descriptor and watching it. Nothing waits while it holds it.
lock = threading.RLock()

_watched: weakref.WeakSet[Inherited] = weakref.WeakSet()


def watch(thing: Inherited) -> None:
    with lock:
        _watched.add(thing)


def _in_child() -> None:
    for thing in list(_watched):
        thing.disown()
    lock.release()


os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_in_child)


class File:
    """A file descriptor that closes with its last reference, and in a forked child."""

    def __init__(self, fd: int) -> None:
        self._open = [fd]
        self.fd = fd
        watch(self)

    def close(self, close: Callable[[int], None] = os.close) -> None:
        self.fd = -1
        try:
            close(self._open.pop())
        except IndexError:
            pass

    disown = __del__ = close
