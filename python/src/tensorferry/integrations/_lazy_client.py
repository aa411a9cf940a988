"""A client for an engine that must go on without its worker."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from .._client import Client
from .._connect import connect
from .._errors import ClosedError, Error, FullError
from .._io import rundir

#: How many seconds a call waits for the worker's answer.
TIMEOUT = 10.0

_SLOW_FAILURE = 0.5
_WARNING_INTERVAL = 60.0

_log = logging.getLogger("tensorferry")
_Result = TypeVar("_Result")


class LazyClient:
    """Connects on first use, unless it is given a client, and turns errors into misses. Threads may share it."""

    def __init__(self, name: str, *, worker: str | None = None, client: Client | None = None) -> None:
        self._name = name
        self._worker = None if worker is None else rundir.check_name(worker)
        self._client = client
        self._lock = threading.Lock()
        self._closed = False
        self._next_attempt = 0.0
        self._next_warning = 0.0

    def attempt(self, action: str, call: Callable[[Client], _Result], otherwise: _Result) -> _Result:
        """Returns the result of call, or otherwise if it raises one of this package's errors.

        After a slow failure, attempts fail at once for as long as that one took, so that a
        worker that hangs does not stall every request.
        """
        started = time.monotonic()
        if started < self._next_attempt:
            return otherwise
        try:
            return call(self._connected())
        except Error as error:
            now = time.monotonic()
            if now - started > _SLOW_FAILURE and not isinstance(error, FullError):
                self._next_attempt = now + (now - started)
            if now >= self._next_warning:
                self._next_warning = now + _WARNING_INTERVAL
                _log.warning("%s could not %s: %s", self._name, action, str(error))
            return otherwise

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._client is not None:
            self._client.close(timeout=TIMEOUT)

    def _connected(self) -> Client:
        with self._lock:
            if self._closed:
                raise ClosedError("it has been closed")
            if self._client is None:
                self._client = connect(self._worker, wait=0, name=self._name)
            return self._client
