"""Serving the nodes of a graph."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, final, overload

from .. import _errors
from .._connect import connect
from .._cuda.devices import same_gpu, uuid_of
from .._errors import InvalidError, NotFoundError
from .._native import Connection, Inbox
from .._protocol import checks, frames
from .._tensors import torch as _torch
from . import parcels
from .loads import Load, Loads
from .serving import Function, Serving
from .task import Task

F = TypeVar("F", bound=Callable[[list[Task]], Sequence[Mapping[str, Any] | None] | None])
G = TypeVar("G", bound=Callable[[str], object])

_STOP = -1  # in place of a frame's kind


@final
class Runner:
    """A process that serves nodes of a graph.

        runner = tensorferry.Runner(device="auto")

        @runner.node(max_batch=32)
        def encoder(batch):
            return [{"hidden": model(task["ids"])} for task in batch]

        runner.serve()

    graph and worker are $TENSORFERRY_GRAPH and $TENSORFERRY_WORKER by default. With a
    device, inputs are torch tensors on it, and "auto" is the worker's GPU or else the CPU.
    Without one they are read-only NumPy arrays. wait and dir are as for connect.
    """

    def __init__(
        self,
        graph: str | None = None,
        worker: str | None = None,
        *,
        device: Any = None,
        wait: float | None = 30.0,
        dir: str | os.PathLike[str] | None = None,
    ) -> None:
        graph = graph or os.environ.get("TENSORFERRY_GRAPH")
        worker = worker or os.environ.get("TENSORFERRY_WORKER")
        if not graph or not worker:
            raise InvalidError("name a graph and a worker, or set TENSORFERRY_GRAPH and TENSORFERRY_WORKER")
        self._graph = checks.text("a graph's name", graph)
        #: The connection to the worker, which the nodes may use too.
        self.client = connect(worker, wait=wait, dir=dir)
        #: The torch device of the inputs, or None.
        self.device = (
            None if device is None else _torch.load().device(self._own_gpu() if device == "auto" else device)
        )
        self._nodes: dict[str, tuple[Function, int]] = {}
        self._loads: dict[str, Load] = {}
        self._gone: list[Callable[[str], object]] = []
        self._stopped = threading.Event()
        self._inbox: Inbox | None = None

    def _own_gpu(self) -> str:
        gpu, cuda = self.client._session.connection().gpu, _torch.load().cuda
        if not gpu or not cuda.is_available():
            return "cpu"
        for ordinal in range(cuda.device_count()):
            if same_gpu(uuid_of(ordinal), gpu):
                return f"cuda:{ordinal}"
        raise InvalidError(f"this process does not see {gpu}, the GPU of worker {self.client.worker!r}")

    @overload
    def node(self, name: F, /) -> F: ...

    @overload
    def node(
        self, name: str | None = None, /, *, max_batch: int = 64, load: Load | None = None
    ) -> Callable[[F], F]: ...

    def node(self, name: Any = None, /, *, max_batch: int = 64, load: Load | None = None) -> Any:
        """Makes a function a node's, by default that of its own name.

        It gets a list of Task, and returns a list with a dict of outputs, or None, for each.
        An output is a tensor or a list of them. An exception fails the whole batch, and so
        does a missing return, if the node has outputs.

        load gets the Layers that this worker is given, and task.loaded has its result. It is
        called before the first step, and again if a replacement of the graph changes the layers.
        The runner drops a result once no request can use it. An exception of the first call
        ends serve, and a later one fails the batch.
        """
        max_batch = checks.count("max_batch", max_batch, 1)

        def register(function: F) -> F:
            node = name if isinstance(name, str) else function.__name__
            self._nodes[node] = function, max_batch
            self._loads.pop(node, None)
            if load is not None:
                self._loads[node] = load
            return function

        return register(name) if callable(name) else register

    def gone(self, function: G) -> G:
        """Has a function called once with the id of each request that a node has seen,
        when it has ended in any way."""
        self._gone.append(function)
        return function

    def serve(self) -> None:
        """Serves those of the nodes that are placed on the worker, and are among $TENSORFERRY_NODES
        if that is set. It waits for the graph to be deployed, and returns when that is removed,
        or replaced by one that places none of them here."""
        session = self.client._session
        connection = session.connection()
        inbox = self._inbox = connection.inbox()
        functions = {name: function for name, (function, _) in self._nodes.items()}
        serving = Serving(
            session, connection, inbox.id, self.device, functions, self._gone, Loads(self._loads)
        )
        if self.device is not None and self.device.type == "cuda" and self.device.index is not None:
            _torch.load().cuda.set_device(self.device)
        try:
            self._attach(connection, inbox)
            while not self._stopped.is_set() and self._take(connection, inbox, serving):
                pass
        finally:
            self._stopped.clear()
            inbox.close()
            connection.post(frames.CANCEL, inbox.id)
            self._inbox = None
            serving.forget_all()

    def stop(self) -> None:
        """Makes serve return after the current step. Any thread, or a signal handler, may call it."""
        self._stopped.set()
        if (inbox := self._inbox) is not None:
            inbox.put((_STOP,))

    def _attach(self, connection: Connection, inbox: Inbox) -> None:
        only = os.environ.get("TENSORFERRY_NODES")
        offers = [
            (name, limit) for name, (_, limit) in self._nodes.items() if not only or name in only.split(",")
        ]
        if only and (lacking := set(only.split(",")) - set(self._nodes)):
            raise InvalidError(
                f"this runner has no function for {sorted(lacking)}, which TENSORFERRY_NODES names"
            )
        connection.post(frames.ATTACH, inbox.id, self._graph, offers)

    def _take(self, connection: Connection, inbox: Inbox, serving: Serving) -> bool:
        """Handles the next frame, and reports whether to go on."""
        frame = inbox.get(None)
        if frame is None or frame[0] == _STOP:
            return False
        if frame[0] == frames.NO_ANSWER:
            raise _errors.decode(frame[1])
        if frame[0] == frames.WORK:
            # Without the frame's references, inputs go as soon as the step lets go of them.
            received, frame = parcels.receive(frame[6]), (*frame[:6], None, *frame[7:])
            serving.work(frame, received)
        elif frame[0] == frames.FORGET:
            serving.forget(frame[2], frame[3])
        elif frame[0] == frames.STAGE:
            serving.stage(frame[2])
        elif frame[0] == frames.DETACHED and frame[2][0] == "closed":
            return False
        elif not frame[2]:
            serving.attach(json.loads(frame[4]))
        else:
            error = _errors.decode(frame[2])
            undeployed = frame[0] == frames.REPLY and isinstance(error, NotFoundError)
            if not undeployed:
                raise _errors.fresh(error)
            if not self._stopped.wait(0.02):
                serving.warn_once(f"waiting: {error}")
                self._attach(connection, inbox)
        return True
