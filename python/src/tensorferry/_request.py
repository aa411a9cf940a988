"""A request to a graph, as its client sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from . import _errors, _parcels, _wire
from ._connection import GRACE, Connection
from ._errors import Error, ExpiredError, InvalidError, Timeout, TooLargeError
from ._inbox import Inbox
from ._memory import Array
from ._parcels import Shards
from ._session import Session
from ._transfer import Transfer
from ._values import Message


@dataclass(frozen=True)
class Walk:
    """The next walk of a steered partition. inputs are persisted, for it and later walks;
    drop names persisted signals that no walk after it needs."""

    name: str
    inputs: Mapping[str, Any] = field(default_factory=dict)
    drop: Sequence[str] = ()


class NodeTiming(NamedTuple):
    """A request's seconds at one node: ready but not yet running, in the node's function,
    and in moving its tensors."""

    steps: int
    queue: float
    compute: float
    transfer: float


@final
class Output:
    """A signal that a request has sent to its client. Its bytes stay while it, or a view, lives."""

    def __init__(self, frame: _wire.Frame, shards: list[Shards]) -> None:
        self.name: str = frame[2]
        self.node: str = frame[3]
        self.walk: str = frame[4]
        #: The iterations in which it was made, outermost first.
        self.loops: tuple[int, ...] = frame[5]
        self._shards = shards

    def __repr__(self) -> str:
        return f"<tensorferry.Output {self.name!r} of node {self.node!r}, loops {self.loops}>"

    @property
    def tensors(self) -> list[Array]:
        """Its list of tensors, as NumPy arrays: read-only views, unless they were joined from shards."""
        return list(map(_parcels.to_numpy, self._shards))

    @property
    def tensor(self) -> Array:
        """Its one tensor."""
        if len(self._shards) != 1:
            raise InvalidError(f"output {self.name!r} is a list of {len(self._shards)} tensors; use .tensors")
        return _parcels.to_numpy(self._shards[0])

    def to_torch(self, device: Any = "cpu") -> list[Any]:
        """Copies its tensors into new ones, on a GPU's current stream."""
        upload = _parcels.Upload(device)
        tensors = list(map(upload.add, self._shards))
        upload.run()
        return tensors


# An output, a frame for the caller's thread, or None for the end.
_Item = Output | _wire.Frame | None


class _Inbox(Inbox[_Item]):
    name = ""  # the request's, once the worker has said it

    def answer(self, frame: _wire.Frame) -> None:
        if frame[0] == _wire.SUBMITTED:
            self.name = frame[2]
        elif frame[0] == _wire.OUTPUT:
            received = _parcels.receive(self.connection, frame[7])
            self.put(Output(frame, [one for one in received if isinstance(one, Shards)]))
        else:
            self.put(frame)

    def fail(self, error: Error | None) -> None:
        self.connection.forget(self.id)
        self.put(error)


def _own(error: BaseException | None) -> Error | None:
    """Words the failure of a request's pass as the request's own."""
    if not isinstance(error, Error):
        return None
    cause = _errors.underlying(error)
    return Timeout(str(cause)) if isinstance(cause, ExpiredError) else _errors.fresh(cause)


@final
class Request:
    """A request that is under way, made by Client.submit.

    Iterate over it, with for or async for, to get its outputs as they come; a failure is
    raised after the last. Leaving a with block, or dropping it, cancels it.
    """

    def __init__(
        self,
        client: Session,
        connection: Connection,
        steer: dict[str, Callable[[str | None], str | Walk | None]],
        timeout: float | None,
    ) -> None:
        #: By node, once it has succeeded, if timings were asked for.
        self.timings: dict[str, NodeTiming] = {}
        self._client, self._steer, self._timeout = client, steer, timeout
        self._transfer: Transfer | None = None
        self._end: list[Error | None] = []
        self._inbox = _Inbox(connection)

    @property
    def id(self) -> str:
        """The name by which runners and status know it."""
        return self._inbox.name

    def _begin(
        self, graph: str, inputs: Mapping[str, Any], params: bytes | str, timings: bool, stream: Any
    ) -> None:
        inbox, timeout, start = self._inbox, self._timeout, time.monotonic()
        try:
            if not isinstance(params, (bytes, str)):
                raise InvalidError(f"params must be bytes or a str, not {type(params).__name__}")
            params = params.encode() if isinstance(params, str) else params
            if len(params) > _wire.MAX_PARAMS:
                raise TooLargeError(f"params take {len(params)} bytes, above the limit of {_wire.MAX_PARAMS}")
            partitions = [_wire.text("a partition", name) for name in self._steer]
            frame = _wire.encode(_wire.SUBMIT, inbox.id, graph, params, partitions, bool(timings))
            self._transfer = self._send(frame, Message((), inputs, ttl=timeout), stream)
        except BaseException:
            inbox.connection.forget(inbox.id)
            raise
        if timeout is not None:  # the worker keeps the deadline, unless it has stopped
            silent = Timeout(
                f"timed out after {timeout:g} s: worker {inbox.connection.worker!r} does not answer"
            )
            cancel = self._transfer.cancel

            def give_up() -> None:
                cancel()
                inbox.fail(silent)

            left = max(start + timeout - time.monotonic(), 0) + GRACE
            inbox.connection.loop.set_alarm(inbox.id, left, give_up)
        self._transfer.done.add_done_callback(lambda done: inbox.fail(_own(done.exception())))

    def _send(self, frame: bytes, message: Message, stream: Any) -> Transfer:
        try:
            return self._client._begin(
                self._inbox.connection, [message], self._timeout, True, stream, frame
            ).transfer
        except Error as error:
            raise _own(error) or error from None

    def cancel(self) -> None:
        """Asks for the request to end. Iterating then raises CancelledError, unless it had ended."""
        if self._transfer is not None and not self._transfer.done.done():
            self._transfer.cancel()

    def close(self) -> None:
        """Cancels the request if it is still running, and drops the outputs that were not taken."""
        self.cancel()
        self._end = self._end or [_errors.ClosedError("the request is closed")]
        if hasattr(self, "_inbox"):  # else the connection had ended
            self._inbox.connection.forget(self._inbox.id)
            while not self._inbox.items.empty():
                self._inbox.items.get()
            self._inbox.put(self._end[0])  # for a thread that waits

    __del__ = close

    def result(self) -> dict[str, list[Array]]:
        """Waits for the end, and returns the tensors of the outputs not yet taken, by name and in order."""
        tensors: dict[str, list[Array]] = {}
        for output in self:
            tensors.setdefault(output.name, []).extend(output.tensors)
        return tensors

    def _take(self, item: _Item | Error) -> Output | None:
        if isinstance(item, Output):
            return item
        if not isinstance(item, tuple):
            self._end = self._end or [item]
        elif item[0] == _wire.TIMED:
            for node, steps, *times in item[2]:
                self.timings[node] = NodeTiming(steps, *(microseconds / 1e6 for microseconds in times[:3]))
        elif item[0] == _wire.TURN:
            try:
                self._take_turn(item[2], item[3] or None)
            except BaseException:
                self.close()
                raise
        return None

    def _take_turn(self, partition: str, after: str | None) -> None:
        choice = self._steer[partition](after)
        walk = choice if isinstance(choice, Walk) else Walk("" if choice is None else choice)
        name, drop = _wire.text("a walk", walk.name), [_wire.text("a signal", one) for one in walk.drop]
        self._send(
            _wire.encode(_wire.STEER, self._inbox.id, partition, name, drop), Message((), walk.inputs), None
        )

    def _raise(self) -> None:
        if self._end[0] is not None:
            raise _errors.fresh(self._end[0])

    def __iter__(self) -> Request:
        return self

    def __next__(self) -> Output:
        while not self._end:
            if (output := self._take(self._inbox.items.get())) is not None:
                return output
        self._raise()
        raise StopIteration

    def __aiter__(self) -> Request:
        return self

    async def __anext__(self) -> Output:
        inbox = self._inbox
        while not self._end:
            if inbox.items.empty():
                await inbox.arrival()
            elif (output := self._take(inbox.items.get())) is not None:
                return output
        self._raise()
        raise StopAsyncIteration

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
