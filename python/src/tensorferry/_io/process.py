"""What becomes of clients when their process forks or ends."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from typing import NoReturn, Protocol

from .. import _native

#: How long closing waits for sends that have not been accepted.
LINGER = 30.0
#: The same after a failure, which should not wait long for a consumer that makes no room.
LINGER_AFTER_FAILURE = 2.0


class Closable(Protocol):
    def close(self, failed: bool | None, linger: float | None) -> None: ...


_sessions: weakref.WeakSet[Closable] = weakref.WeakSet()
_os_exit = os._exit


def close_at_exit(session: Closable) -> None:
    _sessions.add(session)
    _watch_child()


def _close_all(failed: bool | None, linger: float) -> None:
    """failed is None if only the exit status will tell."""
    try:
        for session in list(_sessions):
            session.close(failed, linger)
    finally:
        _native.report_unasked_failures()


@atexit.register
def _at_exit() -> None:
    # Consoles and toolkits also record errors there, but only those that a frame of theirs has caught.
    trace = getattr(sys, "last_traceback", None)
    crashed = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    _close_all(None, LINGER_AFTER_FAILURE if crashed else LINGER)


def _exit_child(status: int) -> NoReturn:
    try:
        _close_all(bool(status), LINGER_AFTER_FAILURE if status else LINGER)
    finally:
        _native.before_hard_exit(status)
        _os_exit(status)


def _watch_child() -> None:
    """A forked child of multiprocessing ends by os._exit, which runs no exit handler. Nothing else
    comes after its threads have ended, and knows its status."""
    global _os_exit
    process = sys.modules.get("multiprocessing.process")
    # A child has no parent_process yet while it imports the main module.
    is_child = process and (process.parent_process() or hasattr(process.current_process(), "_inheriting"))
    if is_child and os._exit is not _exit_child:
        _os_exit, os._exit = os._exit, _exit_child


os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork_in_parent,
    after_in_child=_native.after_fork_in_child,
)
