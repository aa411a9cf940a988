"""Move batches of tensors between processes, through a tensorferry worker.

    with tensorferry.connect("a") as a:
        a.send("b/inbox", {"hidden": h, "ids": ids}, metadata={"request": "7"})

    with tensorferry.connect("b") as b, b.recv("inbox") as p:
        ids = p["ids"]                  # a read-only NumPy view of the arena
        tensors = p.to_torch("cuda:0")  # the caller's own tensors

The bytes under a view never change while it, or a slice of it, is alive. A
client may be shared among threads.
"""

from ._cache import Cache, Entries
from ._client import Client
from ._connect import connect
from ._errors import (
    CancelledError,
    ClosedError,
    DeviceError,
    Error,
    ExpiredError,
    FullError,
    InvalidError,
    NoMemoryError,
    NotFoundError,
    Outcome,
    PurgedError,
    RejectedError,
    Timeout,
    TooLargeError,
    UnavailableError,
    UnreachableError,
    WorkerLostError,
)
from ._events import Events, Operation
from ._graphs.request import NodeTiming, Output, Request, StreamUsage, Walk
from ._graphs.result import Layers
from ._graphs.runner import Runner
from ._graphs.task import Task
from ._jobs.job import Job
from ._jobs.runner import Assignment
from ._pass import Pass, TensorInfo
from ._passes import Passes
from ._queues.queue import JoinableQueue, Queue
from ._reservation import Reservation
from ._transfer import Step, Transfer
from ._values import Blocks, Message, Raw, Rows
from ._version import __version__ as __version__
from ._weights import Weights

__all__ = [
    "Assignment",
    "Blocks",
    "Cache",
    "CancelledError",
    "Client",
    "ClosedError",
    "DeviceError",
    "Entries",
    "Error",
    "Events",
    "ExpiredError",
    "FullError",
    "InvalidError",
    "Job",
    "JoinableQueue",
    "Layers",
    "Message",
    "NoMemoryError",
    "NodeTiming",
    "NotFoundError",
    "Operation",
    "Outcome",
    "Output",
    "Pass",
    "Passes",
    "PurgedError",
    "Queue",
    "Raw",
    "RejectedError",
    "Request",
    "Reservation",
    "Rows",
    "Runner",
    "Step",
    "StreamUsage",
    "Task",
    "TensorInfo",
    "Timeout",
    "TooLargeError",
    "Transfer",
    "UnavailableError",
    "UnreachableError",
    "Walk",
    "Weights",
    "WorkerLostError",
    "connect",
]
