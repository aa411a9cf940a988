"""A runner's steps, and the tensors that it keeps between them."""

from __future__ import annotations

import functools
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from .. import _errors, _native
from .._errors import Error, InvalidError
from .._io.session import Session
from .._native import Connection, Send
from .._protocol import frames
from . import ownership
from . import parcels as _parcels
from .loads import Loads
from .parcels import Resident, Shards
from .result import Duty, Result, axis_first
from .task import Task

Failure = tuple[str, str]
#: Makes the fields of an answer to the worker, given why its tensors could not go with it.
Answer = Callable[[Failure | None], tuple[object, ...]]
Function = Callable[[list[Task]], Any]

_log = logging.getLogger("tensorferry")


_NO_RESOURCES: Mapping[str, bytes] = MappingProxyType({})


class _Outcome(NamedTuple):
    """What a step that is built ahead needs to know of the task before it."""

    run: int
    how: int
    lengths: list[int | None]  # by output
    attached: dict[str, bytes]


class _KnownRequest:
    """A request that the runner has seen."""

    def __init__(self, params: bytes) -> None:
        self.params = params
        self.resources = _NO_RESOURCES
        self.last: dict[int, _Outcome] = {}  # by node


def _with_changes(resources: Mapping[str, bytes], changes: Iterable[frames.Frame]) -> Mapping[str, bytes]:
    changed = {**resources, **{one[0]: one[1] for one in changes}}
    return MappingProxyType({name: value for name, value in changed.items() if value})


class Serving:
    def __init__(
        self,
        session: Session,
        connection: Connection,
        ident: int,
        device: Any,
        functions: Mapping[str, Function],
        gone: Sequence[Callable[[str], object]],
        loads: Loads,
    ) -> None:
        self.duties: dict[int, Duty] = {}
        self._session, self._connection, self._id = session, connection, ident
        self._device, self._functions, self._gone = device, functions, gone
        self._loads = loads
        self._known: dict[str, _KnownRequest] = {}
        self._kept: dict[Resident, tuple[Any, int]] = {}  # each with its shard axis
        self._warned: set[str] = set()

    def attach(self, duties: Mapping[str, Any]) -> None:
        """Takes the runner's first duties, and loads for them."""
        self.duties = {int(number): Duty.read(duty) for number, duty in duties.items()}
        self._loads.attach(self.duties[number] for number in sorted(self.duties))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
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
        self._loads.forget(requests)

    def forget_all(self) -> None:
        self.forget(list(self._kept), list(self._known))

    def work(self, frame: frames.Frame, received: list[Any]) -> None:
        _, _, number, node, orders, inputs, *_ = frame
        if len(frame) > 7 and frame[7]:  # the node's first step in a graph that has replaced another
            self.duties[node] = Duty.read(json.loads(frame[7]))
            self._loads.replace(self.duties[node])
        duty, upload = self.duties[node], _parcels.Upload(self._device)
        results = [Result(duty, order) for order in orders]
        with ownership.outside_inference_mode():
            batch = self._batch(results, orders, inputs, received, upload)
        received.clear()
        compute = self._call(duty, batch, upload) if batch else 0.0
        del batch  # or an input that is passed on would not count as fresh
        self._keep(results)
        self._complete(number, node, results, round(compute * 1e6))

    def _batch(
        self,
        results: list[Result],
        orders: frames.Frame,
        inputs: frames.Frame,
        received: list[Any],
        upload: _parcels.Upload,
    ) -> list[Task]:
        """Returns the tasks that the node is to see."""
        batch, at, parcel = [], 0, 0
        for result, order in zip(results, orders, strict=True):
            if order[2]:
                self._known[order[0]] = _KnownRequest(order[3])
            known = self._known.get(order[0])
            if known is None:
                task = Task(result, order, b"", _NO_RESOURCES)
            else:
                if len(order) > 10 and order[10]:
                    known.resources = _with_changes(known.resources, order[10])
                task = Task(result, order, known.params, known.resources)
            if known is not None and not task.failed:
                task._chunks = inputs[at : at + len(result.duty.inputs)]
                at += len(task._chunks)
                for count, run, output, _, _, *more in task._chunks:
                    parcels, parcel = received[parcel : parcel + count], parcel + count
                    if run:
                        parcels = self._promised(task, known, run, output)
                    try:
                        self._read(task, parcels, bool(more and more[0]), upload)
                    except Exception as error:  # noqa: BLE001 - it fails the request, and not the runner
                        task.fail(f"an input: {error}")
                        task.failed = task.ranks > 1
            if result.outcome == frames.TASK_DONE or task.failed:
                batch.append(task)
        return batch

    def _read(self, task: Task, parcels: list[Any], last_reader: bool, upload: _parcels.Upload) -> None:
        """Gives a task its next input."""
        index = len(task._inputs)
        tensors: list[Any] = []
        task._inputs.append(tensors)
        for one in parcels:
            if isinstance(one, Shards):
                tensors.append(_parcels.to_input(one) if self._device is None else upload.add(one))
            elif one is not None:
                kept = self._kept[one][0]
                tensors.append(_parcels.as_received(kept, self._device))
                if last_reader:
                    task._result.taken.append(one)
                elif tensors[-1] is kept:
                    task._shared.setdefault(index, []).append(len(tensors) - 1)
        if index in task._shared and not task._duty.streams[index]:  # stacking a chunk copies it anyway
            task._unshare(index)

    def _promised(self, task: Task, known: _KnownRequest, run: int, output: int) -> list[Resident]:
        """Finds an output of the task that this one was built on. Without it the task is
        skipped, but a group must still see it, unless all its ranks put it off."""
        for before, outcome, lengths, attached in known.last.values():
            if before == run:
                length = lengths[output]
                if outcome == frames.TASK_DONE and length is not None:
                    if attached:  # the worker has yet to learn of these
                        task.resources = _with_changes(task.resources, attached.items())
                    return [(run, output, position) for position in range(length)]
                task.failed = task.ranks > 1 and outcome != frames.TASK_NOT_YET
        task._result.outcome = frames.TASK_SKIPPED
        return []

    def _call(self, duty: Duty, batch: list[Task], upload: _parcels.Upload) -> float:
        """Runs the node's function, and returns how long it took."""
        start = time.perf_counter()
        try:
            loaded = self._loads.get(duty, (task.id for task in batch if task.id in self._known))
            for task in batch:
                task.loaded = loaded
            upload.run()
            start = time.perf_counter()
            returned = self._functions[duty.node](list(batch))
            compute = time.perf_counter() - start
            with ownership.outside_inference_mode():
                _take_outputs(duty, batch, returned)
        except Exception as error:  # noqa: BLE001 - it fails the batch, and not the runner
            compute = time.perf_counter() - start
            _log.exception("node %r failed a batch of %d", duty.node, len(batch))
            reason = f"{type(error).__name__}: {error}"
            if len(batch) > 1:
                reason = f"a batch of {len(batch)} requests failed, and another may be the cause: {reason}"
            for task in batch:
                task.fail(reason)
        return compute

    def _keep(self, results: list[Result]) -> None:
        """Stores the outputs that stay, in memory that only their readers can reach."""
        done = [result for result in results if result.outcome == frames.TASK_DONE]
        for result in done:
            for key in result.taken:
                self._kept.pop(key, None)
        places = [(result, key, tensors) for result in done for key, tensors in result.kept()]
        for place in ownership.exposed([tensors[key[2]] for _, key, tensors in places]):
            result, (_, output, position), tensors = places[place]
            try:
                tensors[position] = ownership.duplicate(tensors[position])
            except Exception as error:  # noqa: BLE001 - it fails the request, and not the runner
                name = list(result.duty.outputs)[output]
                result.fail(f"output {name!r} could not be copied: {type(error).__name__}: {error}")
        for result, key, tensors in places:
            self._kept[key] = tensors[key[2]], result.duty.axes[key[1]]

    def _discard(self, result: Result) -> None:
        """Drops the outputs of a request that has failed, since the worker never learns of them."""
        for key, _ in result.kept():
            self._kept.pop(key, None)

    def _complete(self, number: int, node: int, results: list[Result], compute: int) -> None:
        def frame(error: Failure | None) -> tuple[object, ...]:
            for result in results:
                if error is not None or result.outcome == frames.TASK_FAILED:
                    self._discard(result)
            answers = [one.fields() for one in results] if error is None else []
            return frames.COMPLETE, self._id, number, compute, answers, error

        speculates = self.duties[node].speculates
        try:
            self._answer_step(frame, results, speculates)
        except InvalidError:
            for result in results:  # find the requests that are to blame
                result.check()
            try:
                self._answer_step(frame, results, speculates)
            except Error as error:
                self._fail(frame, error)
        except Error as error:
            self._fail(frame, error)
        for result in results:
            if speculates and result.request in self._known:
                lengths = [None if tensors is None else len(tensors) for tensors in result.outputs]
                outcome = _Outcome(result.run, result.outcome, lengths, result.attached)
                self._known[result.request].last[node] = outcome

    def _answer_step(self, frame: Answer, results: list[Result], speculates: bool) -> None:
        """Sends a step's answer, and returns once the node may change the tensors that left with it."""
        tensors = [tensor for result in results for tensor in result.leaving()]
        # A GPU's tensors are read in the order of their stream, so the next step need not wait for them.
        waits = not speculates or not any(map(ownership.is_on_gpu, tensors))
        if not waits:
            tensors = [one if ownership.is_on_gpu(one) else _snapshot(one) for one in tensors]
        staged = self._answer(frame, tensors)
        if staged is not None and waits:
            staged.wait(frames.STAGED, None)

    def stage(self, residents: Sequence[Resident]) -> None:
        def frame(error: Failure | None) -> tuple[object, ...]:
            return frames.STAGE, self._id, residents, error

        try:
            staged = self._answer(frame, [axis_first(*self._kept[key[:3]]) for key in residents])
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

    def _fail(self, frame: Answer, error: Error | None) -> None:
        if error is not None:
            self._connection.post(*frame(_errors.encode(_errors.underlying(error))))


@functools.lru_cache(maxsize=64)
def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _snapshot(tensor: Any) -> Any:
    _native.check_tensor(tensor)  # so that what is no tensor is refused as such
    return ownership.duplicate(tensor)


def _take_outputs(duty: Duty, batch: list[Task], returned: object) -> None:
    if returned is None:
        for task in batch:
            if duty.outputs and task._result.outcome == frames.TASK_DONE:
                task.fail("it returned None, and not a list with a dict of outputs, or None, for each task")
    elif isinstance(returned, (list, tuple)) and len(returned) == len(batch):
        for task, outputs in zip(batch, returned, strict=True):
            task._result.give(outputs)
    else:
        size = (
            f"{len(returned)} results"
            if isinstance(returned, (list, tuple))
            else f"a {type(returned).__name__}"
        )
        raise InvalidError(
            f"it returned {size} for a batch of {len(batch)}, and not a list with a dict for each"
        )
    for task in batch:
        if task._result.outcome == frames.TASK_NOT_YET:
            task._check_unchanged()
