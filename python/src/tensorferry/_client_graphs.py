"""A client's calls about graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from . import _wire
from ._request import Request, Walk
from ._session import Session


class GraphCalls(Session):
    def deploy(
        self, path: str | os.PathLike[str], *, replace: bool = False, timeout: float | None = None
    ) -> None:
        """Gives a graph file to this worker, which passes it on to the graph's others. Its commands
        are never run. With replace, a graph of that name serves until this one is ready."""
        with open(path, "rb") as file:
            self._ask(timeout, _wire.DEPLOY, file.read(_wire.MAX_DESCRIPTION), 0, bool(replace))

    def undeploy(self, graph: str, *, timeout: float | None = None) -> None:
        """Removes a graph from all its workers, and fails its requests."""
        self._ask(timeout, _wire.UNDEPLOY, _wire.text("a graph's name", graph))

    def submit(
        self,
        graph: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        params: bytes | str = b"",
        timeout: float | None = None,
        timings: bool = False,
        steer: Mapping[str, Callable[[str | None], str | Walk | None]] | None = None,
        stream: Any = None,
    ) -> Request:
        """Hands a request to this worker, which conducts it, and returns once it is queued there.

        params reaches every node as it is. timeout is the deadline of the whole request.
        steer chooses the walks of the named partitions, in place of the file: each function
        gets None at the start and then the walk that has ended, and returns the next, or None.
        """
        timeout = _wire.seconds("the timeout", timeout)
        request = Request(self, self._connection(timeout), dict(steer or {}), timeout)
        request._begin(_wire.text("a graph's name", graph), inputs or {}, params, timings, stream)
        return request
