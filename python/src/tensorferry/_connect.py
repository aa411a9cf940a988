"""Making a client."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

from . import _native
from ._client import Client
from ._cuda.devices import uuid_of
from ._errors import InvalidError
from ._io import rundir
from ._io.greeting import Target
from ._io.session import Session
from ._protocol import checks

_DEFAULT = Target(worker="default", start=True)


def connect(
    worker: str | None = None,
    *,
    device: Any = None,
    start: bool = False,
    wait: float | None = 2.0,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Client:
    """Connects to the named worker, to the one that runs on a GPU, or else to $TENSORFERRY_WORKER.

    With none of those, it connects to the user's default worker, and starts it if need be,
    now and after it has gone. With start, it does the same for a device that has no worker.

    device is "cuda:N", a torch.device, an ordinal or a GPU's UUID, or with start also "cpu",
    for the default worker. wait is how long to wait for a worker that it does not start, and
    that is not running or not available, now and after a restart. name is how status and
    errors name this client. dir is the runtime directory.
    """
    target = _choose(worker, device, start)
    if name is None:
        name = program_name()
    seconds = _native.seconds("wait", wait)
    longest = math.inf if seconds is None else seconds
    return Client(Session(rundir.locate(dir), target, checks.text("name", name), longest))


def program_name() -> str:
    program = os.path.basename(sys.argv[0] if sys.argv else "")
    return program[:60] if program.isprintable() and program[:1] not in ("", "-") else "python"


def _choose(worker: str | None, device: Any, start: bool) -> Target:
    if worker is not None:
        if device is not None:
            raise InvalidError("give either a worker's name or a device")
        if start:
            raise InvalidError("a named worker is never started: leave out either the name or start")
        return Target(worker=rundir.check_name(worker))
    if device is None:
        named = os.environ.get("TENSORFERRY_WORKER")
        return Target(worker=rundir.check_name(named)) if named else _DEFAULT
    if start and str(device) == "cpu":
        return _DEFAULT
    return Target(gpu=uuid_of(device), start=bool(start))
