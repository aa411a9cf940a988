"""The client, and connecting. Its calls are grouped by topic, in the _client_ modules."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, final

from . import _events, _rundir, _weights, _wire
from ._client_graphs import GraphCalls
from ._client_jobs import JobCalls
from ._client_recv import RecvCalls
from ._client_send import SendCalls
from ._errors import InvalidError
from ._events import Events, Operation


def connect(
    worker: str | None = None,
    *,
    device: Any = None,
    wait: float | None = 2.0,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Client:
    """Connects to the named worker, to the one that runs on a GPU, or else to $TENSORFERRY_WORKER.

    device is "cuda:N", a torch.device, an ordinal or a GPU's UUID. wait is how long
    to wait for a worker that is not running or not available, now and after a restart.
    name is how status and errors name this client. dir is the runtime directory.
    """
    if worker is None and device is None:
        worker = os.environ.get("TENSORFERRY_WORKER") or None
    if (worker is None) == (device is None):
        raise InvalidError("give either a worker's name or a device")
    gpu = None
    if worker is None:
        from ._driver import uuid_of

        gpu = uuid_of(device)
    else:
        _rundir.check_name(worker)
    if name is None:
        program = os.path.basename(sys.argv[0] if sys.argv else "")
        name = program[:60] if program.isprintable() and program[:1] not in ("", "-") else "python"
    seconds = _wire.seconds("wait", wait)
    return Client(
        _rundir.locate(dir), worker, gpu, _wire.text("name", name), math.inf if seconds is None else seconds
    )


@final
class Client(SendCalls, JobCalls, RecvCalls, GraphCalls):
    """A connection to a worker, made by connect. Threads may share it.

    When the worker restarts, calls in flight raise WorkerLostError, and the next
    one connects again. So does the first call in a forked child. Every timeout is
    in seconds, and None waits for ever.
    """

    def __repr__(self) -> str:
        return f"<tensorferry.Client of worker {self.worker!r}{', closed' * self._closed}>"

    def put_weights(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> str:
        """Publishes a safetensors file until its key, "sha256/" and the hash, is dropped.
        Returns the hash, which is the file's SHA-256 in hexadecimal."""
        message, digest = _weights.describe(path)
        held = self.status(timeout=timeout)["cache"]["weights"]
        if not any(one["hash"] == digest and not one["from"] for one in held):
            self.send_batch([message], timeout=timeout)
        return digest

    def drop(self, address: str, *, timeout: float | None = None) -> None:
        """Removes the key "worker/key". Those who fetched it keep their views."""
        self._ask(timeout, _wire.DROP, _wire.text("an address", address))

    def purge(self, address: str, *, timeout: float | None = None) -> int:
        """Fails the passes that wait in "worker/channel", and returns how many there were."""
        return int(self._ask(timeout, _wire.PURGE, _wire.text("an address", address))[3])

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `tensorferry status --json` prints."""
        return dict(json.loads(self._ask(timeout, _wire.INSPECT)[4]))

    def events(
        self,
        *,
        follow: bool = False,
        cursor: str | None = None,
        new: bool = False,
        timeout: float | None = None,
    ) -> Events:
        """Iterates over the events that the worker remembers, or those after cursor.

        follow goes on until the worker stops, and new leaves out what is remembered.
        timeout bounds each wait. A loop that falls too far behind is cut off with
        FullError or WorkerLostError, and may resume from its cursor.
        """
        self._check()
        return Events(
            self._directory, self.worker, cursor, follow, new, _wire.seconds("the timeout", timeout)
        )

    def operation(self) -> Operation:
        """Opens an operation, and reserves the slot for its terminal event. Use it in a with block."""
        return Operation(self._connection(), 0)

    def emit(
        self,
        kind: str,
        *,
        subjects: Mapping[str, str] | None = None,
        summary: str = "",
        reason: str = "",
        severity: str = "",
        done: int = 0,
        total: int = 0,
        timeout: float | None = None,
    ) -> str:
        """Operation.emit, for a state event that belongs to no operation."""
        connection = self._connection(_wire.seconds("the timeout", timeout))
        return _events.emit(connection, 0, kind, subjects, summary, reason, severity, done, total, timeout)

    def __enter__(self) -> Client:
        return self
