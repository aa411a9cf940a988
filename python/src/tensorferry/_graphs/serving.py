"""A runner's steps, and the tensors that it keeps between them."""

from __future__ import annotations

import functools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _errors, _native
from .._errors import Error, InvalidError
from .._io.session import Session
from .._native import Connection, Send
from .._protocol import frames
from . import parcels as _parcels
from .parcels import Resident, Shards
from .task import Duty, Task

Failure = tuple[str, str]
#: Makes the fields of an answer to the worker, given why its tensors could not go with it.
Answer = Callable[[Failure | None], tuple[object, ...]]
Function = Callable[[list[Task]], Any]

_log = logging.getLogger("tensorferry")


class _KnownRequest:
    """A request that the runner has seen."""

    def __init__(self, params: bytes) -> None:
        self.params = params
        self.last: dict[int, tuple[int, int, list[list[Any] | None]]] = {}  # by node: run, outcome, outputs


class Serving:
    def __init__(
        self,
        session: Session,
        connection: Connection,
        ident: int,
        device: Any,
        functions: Mapping[str, Function],
        gone: Sequence[Callable[[str], object]],
    ) -> None:
        self.duties: dict[int, Duty] = {}
        self._session, self._connection, self._id = session, connection, ident
        self._device, self._functions, self._gone = device, functions, gone
        self._known: dict[str, _KnownRequest] = {}
        self._kept: dict[Resident, tuple[Any, int]] = {}  # each with its shard axis
        self._said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning("%s", message)

    def forget(self, residents: Sequence[Resident], requests: Sequence[str]) -> None:
        for key in residents:
            self._kept.pop(key[:3], None)
        for request in requests:
            del self._known[request]
            for function in self._gone:
                try:
                    function(request)
                except Exception:  # noqa: BLE001 - the others must still be told
                    _log.exception("the gone function failed for request %s", request)

    def forget_all(self) -> None:
        self.forget(list(self._kept), list(self._known))

    def work(self, frame: frames.Frame, received: list[Any]) -> None:
        _, _, number, node, orders, inputs, *_ = frame
        if len(frame) > 7 and frame[7]:  # the node's first step in a graph that has replaced another
            self.duties[node] = Duty.read(json.loads(frame[7]))
        duty, upload = self.duties[node], _parcels.Upload(self._device)
        tasks, at, parcel = [], 0, 0
        for order in orders:
            if order[2]:
                self._known[order[0]] = _KnownRequest(order[3])
            known = self._known.get(order[0])
            task = Task(duty, order, known.params if known else b"")
            tasks.append(task)
            if known is not None and not task.failed:
                task._chunks, at = inputs[at : at + len(duty.inputs)], at + len(duty.inputs)
                for count, run, output, *_ in task._chunks:
                    parcels, parcel = received[parcel : parcel + count], parcel + count
                    try:
                        task._inputs.append(
                            self._promised(task, known, run, output) if run else self._read(parcels, upload)
                        )
                    except Exception as error:  # noqa: BLE001 - it fails the request, and not the runner
                        task._inputs.append([])
                        task.fail(f"an input: {error}")
                        task.failed = task.ranks > 1
        received.clear()
        batch = [task for task in tasks if task._outcome == frames.TASK_DONE or task.failed]
        compute = self._call(duty, batch, upload) if batch else 0.0
        self._complete(number, node, tasks, round(compute * 1e6))

    def _read(self, parcels: list[Any], upload: _parcels.Upload) -> list[Any]:
        tensors = []
        for one in parcels:
            if isinstance(one, Shards):
                tensors.append(_parcels.to_numpy(one) if self._device is None else upload.add(one))
            elif one is not None:
                tensors.append(_parcels.as_received(self._kept[one][0], self._device))
        return tensors

    def _promised(self, task: Task, known: _KnownRequest, run: int, output: int) -> list[Any]:
        """Returns an output of the task that this one was built on. Without it the task is
        skipped, but a group must still see it, unless all its ranks put it off."""
        for before, outcome, outputs in known.last.values():
            if before == run:
                if outcome == frames.TASK_DONE and (tensors := outputs[output]) is not None:
                    return [_parcels.as_received(tensor, self._device) for tensor in tensors]
                task.failed = task.ranks > 1 and outcome != frames.TASK_NOT_YET
        task._outcome = frames.TASK_SKIPPED
        return []

    def _call(self, duty: Duty, batch: list[Task], upload: _parcels.Upload) -> float:
        """Runs the node's function, and returns how long it took."""
        start = time.perf_counter()
        try:
            upload.run()
            start = time.perf_counter()
            outputs = self._functions[duty.node](list(batch))
            outputs = [None] * len(batch) if outputs is None else outputs
            if not isinstance(outputs, (list, tuple)) or len(outputs) != len(batch):
                size = (
                    f"{len(outputs)} results"
                    if isinstance(outputs, (list, tuple))
                    else f"a {type(outputs).__name__}"
                )
                raise InvalidError(
                    f"it returned {size} for a batch of {len(batch)}, and not a list with a dict for each"
                )
            for task, own in zip(batch, outputs, strict=True):
                task._give(own)
        except Exception as error:  # noqa: BLE001 - it fails the batch, and not the runner
            _log.exception("node %r failed a batch of %d", duty.node, len(batch))
            for task in batch:
                task.fail(f"{type(error).__name__}: {error}")
        return time.perf_counter() - start

    def _complete(self, number: int, node: int, tasks: list[Task], compute: int) -> None:
        def frame(error: Failure | None) -> tuple[object, ...]:
            return frames.COMPLETE, self._id, number, compute, list(map(_result, tasks)), error

        try:
            staged = self._answer(frame, [tensor for task in tasks for tensor in _leaving(task)])
        except InvalidError:
            for task in tasks:  # find the requests that are to blame
                _check(task)
            staged = self._answer_or_fail(frame, [tensor for task in tasks for tensor in _leaving(task)])
        except Error as error:
            staged = None
            self._fail(frame, error)
        for task in tasks:
            self._keep(task, node)
        if staged is not None and not self.duties[node].speculates:
            staged.wait(frames.STAGED, None)  # from now on the node may reuse its buffers

    def _keep(self, task: Task, node: int) -> None:
        run, keep, duty = task._order[1], task._order[8], task._duty
        if duty.speculates and (known := self._known.get(task.id)) is not None:
            known.last[node] = run, task._outcome, task._outputs
        if task._outcome != frames.TASK_DONE:
            return
        for output, tensors in enumerate(task._outputs):
            if tensors and keep >> output & 1:
                for position, tensor in enumerate(tensors):
                    self._kept[run, output, position] = tensor, duty.axes[output]

    def stage(self, residents: Sequence[Resident]) -> None:
        def frame(error: Failure | None) -> tuple[object, ...]:
            return frames.STAGE, self._id, residents, error

        try:
            staged = self._answer(frame, [_axis_first(*self._kept[key[:3]]) for key in residents])
        except Error as error:
            if len(residents) == 1:
                self._fail(frame, error)
            else:
                for key in residents:  # find those that are to blame
                    self.stage([key])
        else:
            if staged is not None:
                staged.wait(frames.STAGED, None)

    def _answer(self, frame: Answer, tensors: list[Any]) -> Send | None:
        """Sends a frame with its tensors, or if they turn out not to fit, alone with the reason."""
        if not tensors:
            self._connection.post(*frame(None))
            return None
        named, enclosed = (
            dict(zip(_numbers(len(tensors)), tensors, strict=True)),
            _native.encode(*frame(None)),
        )
        send = self._connection.send(self._session, None, False, None, (), named, None, None, None, enclosed)

        def report() -> None:
            self._fail(frame, send.error(frames.ACCEPTED))

        if not send.watch(frames.ACCEPTED, report, True):
            report()
        return send

    def _answer_or_fail(self, frame: Answer, tensors: list[Any]) -> Send | None:
        try:
            return self._answer(frame, tensors)
        except Error as error:
            self._fail(frame, error)
            return None

    def _fail(self, frame: Answer, error: Error | None) -> None:
        if error is not None:
            self._connection.post(*frame(_errors.encode(_errors.underlying(error))))


@functools.lru_cache(maxsize=64)
def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _staged(task: Task) -> int:
    """Returns a bit for each output that leaves the process."""
    if task._outcome != frames.TASK_DONE:
        return 0
    return int(task._order[6] | (task._order[7] if task._stops else 0))


def _leaving(task: Task, only: int = -1) -> list[Any]:
    staged, axes = _staged(task) & only, task._duty.axes
    return [
        _axis_first(tensor, axes[output])
        for output, tensors in enumerate(task._outputs)
        if tensors and staged >> output & 1
        for tensor in tensors
    ]


def _axis_first(tensor: Any, axis: int) -> Any:
    if axis <= 0:
        return tensor
    if getattr(tensor, "ndim", 0) <= axis:
        raise InvalidError(f"it is sharded along axis {axis}, and has no such axis")
    return np.moveaxis(tensor, axis, 0) if isinstance(tensor, np.ndarray) else tensor.movedim(axis, 0)


def _check(task: Task) -> None:
    for name, output in task._duty.outputs.items():
        try:
            for tensor in _leaving(task, 1 << output):
                _native.check_tensor(tensor)
        except InvalidError as error:
            task.fail(f"output {name!r}: {error}")


def _result(task: Task) -> tuple[object, ...]:
    if task._outcome != frames.TASK_DONE:
        return task._outcome, task._reason
    counts = [0 if tensors is None else len(tensors) + 1 for tensors in task._outputs]
    return frames.TASK_DONE, "", task._stops, counts, _staged(task)
