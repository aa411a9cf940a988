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
from ._io.session import Session
from ._protocol import checks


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
        gpu = uuid_of(device)
    else:
        rundir.check_name(worker)
    if name is None:
        program = os.path.basename(sys.argv[0] if sys.argv else "")
        name = program[:60] if program.isprintable() and program[:1] not in ("", "-") else "python"
    seconds = _native.seconds("wait", wait)
    longest = math.inf if seconds is None else seconds
    return Client(Session(rundir.locate(dir), worker, gpu, checks.text("name", name), longest))
