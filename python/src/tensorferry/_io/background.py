"""A connection's background thread, and what it does when the worker dies."""

from __future__ import annotations

import contextlib
import threading

from .._errors import Error, Timeout
from .._native import Connection
from . import greeting

_REHOME_TIMEOUT = 10.0


def start(connection: Connection, directory: str, name: str) -> None:
    """Starts the thread, which ends with the connection's last hold. name is the client's."""

    def serve() -> None:
        while connection.serve():
            for source, owner in connection.orphans().items():
                with contextlib.suppress(Error):
                    _rehome(connection, source, greeting.greet(directory, owner, name, _REHOME_TIMEOUT))

    def _rehome(lost: Connection, source: int, home: Connection) -> None:
        try:
            _move_holds(lost, source, home)
        finally:
            home.retire()
            start(home, directory, name)

    threading.Thread(target=serve, name=f"tensorferry-{connection.worker}", daemon=True).start()


def _move_holds(lost: Connection, source: int, home: Connection) -> None:
    """Moves the views of another worker's arena to a connection with that worker.

    They were held through the worker that has gone, and are now safe only because the
    owner's pipe is open here, which also keeps all else that it held. If moving fails,
    the pipe stays open until the last view goes.
    """
    for call in home.adopt(lost, source):
        if call.peek(_REHOME_TIMEOUT) is None:
            raise Timeout(f"worker {home.worker!r} does not answer")
        call.reply()
    home.close_pipes(source)
    lost.close_pipes(source)
