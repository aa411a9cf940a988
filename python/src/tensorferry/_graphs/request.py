"""A request to a graph, as its client sees it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from .. import _errors, _native
from .._errors import Error, ExpiredError, InvalidError, Timeout, TooLargeError
from .._io import aio
from .._io.session import GRACE, Session
from .._protocol import checks, frames
from .._tensors.dtypes import Array
from . import parcels as _parcels
from .parcels import Shards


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

    def __init__(self, frame: frames.Frame, claim: object) -> None:
        self.name: str = frame[2]
        self.node: str = frame[3]
        self.walk: str = frame[4]
        #: The iterations in which it was made, outermost first.
        self.loops: tuple[int, ...] = frame[5]
        self._shards = [one for one in _parcels.receive(frame[7]) if isinstance(one, Shards)]
        self._claim = claim  # which puts it back if an interrupt keeps it from its caller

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
        session: Session,
        steer: dict[str, Callable[[str | None], str | Walk | None]],
        timeout: float | None,
    ) -> None:
        #: By node, once it has succeeded, if timings were asked for.
        self.timings: dict[str, NodeTiming] = {}
        self._session, self._steer, self._timeout = session, steer, timeout
        # The worker keeps the deadline, unless it has stopped.
        self._give_up_at = None if timeout is None else time.monotonic() + timeout + GRACE
        self._id = ""
        self._pass: _native.Send | None = None  # which is done when the request is
        self._end: list[Error | None] = []
        self._gathered: list[Output] = []  # by a call of result that has not returned
        self._connection = session.connection(timeout)
        self._inbox = self._connection.inbox()

    @property
    def id(self) -> str:
        """The name by which runners and status know it."""
        if not self._id and (frame := self._inbox.peek(0)) and frame[0] == frames.SUBMITTED:
            self._id = frame[2]
        return self._id

    def _begin(
        self, graph: str, inputs: Mapping[str, Any], params: bytes | str, timings: bool, stream: Any
    ) -> None:
        if not isinstance(params, (bytes, str)):
            raise InvalidError(f"params must be bytes or a str, not {type(params).__name__}")
        params = params.encode() if isinstance(params, str) else params
        if len(params) > frames.MAX_PARAMS:
            raise TooLargeError(f"params take {len(params)} bytes, above the limit of {frames.MAX_PARAMS}")
        partitions = [checks.text("a partition", name) for name in self._steer]
        frame = _native.encode(frames.SUBMIT, self._inbox.id, graph, params, partitions, bool(timings))
        self._pass = self._send(frame, inputs, self._timeout, stream)
        self._pass.follow(self._inbox)

    def _send(self, frame: bytes, inputs: Mapping[str, Any], ttl: float | None, stream: Any) -> _native.Send:
        try:
            return self._connection.send(
                self._session, self._timeout, True, stream, (), inputs, None, ttl, None, frame
            )
        except Error as error:
            raise _own(error) or error from None

    def cancel(self) -> None:
        """Asks for the request to end. Iterating then raises CancelledError, unless it had ended."""
        if self._pass is not None:
            self._pass.cancel()

    def close(self) -> None:
        """Cancels the request if it is still running, and drops the outputs that were not taken."""
        self.cancel()
        closed = "closed", "the request is closed"
        self._end = self._end or [_errors.decode(closed)]
        self._gathered = []
        if hasattr(self, "_inbox"):  # else the connection had ended
            self._id = self.id
            self._inbox.close()
            self._inbox.put((frames.NO_ANSWER, closed))  # for a thread that waits

    __del__ = close

    def result(self) -> dict[str, list[Array]]:
        """Waits for the end, and returns the tensors of the outputs not yet taken, by name and in order."""
        self._gathered.extend(self)
        tensors: dict[str, list[Array]] = {}
        for output in self._gathered:
            tensors.setdefault(output.name, []).extend(output.tensors)
        self._gathered = []
        return tensors

    def _time_left(self) -> float | None:
        return None if self._give_up_at is None else max(self._give_up_at - time.monotonic(), 0)

    def _is_output_next(self, timeout: float | None) -> bool:
        """Waits for a frame, and handles it unless it is an output. A frame stays in the
        inbox until it has had its effect, so that an interrupt loses nothing."""
        frame = self._inbox.peek(timeout)
        if frame is None:
            if self._time_left() == 0:
                self.cancel()
                silent = (
                    f"timed out after {self._timeout:g} s: worker {self._connection.worker!r} does not answer"
                )
                self._end = self._end or [Timeout(silent)]
        elif frame[0] == frames.OUTPUT:
            return True
        elif frame[0] == frames.NO_ANSWER:
            self._end = self._end or [_errors.decode(frame[1])]
        elif frame[0] == frames.PROGRESS and self._pass is not None:
            self._end = self._end or [_own(self._pass.error(frames.DONE))]
        else:
            self._handle(frame)
            self._inbox.get(0)
        return False

    def _handle(self, frame: frames.Frame) -> None:
        if frame[0] == frames.SUBMITTED:
            self._id = frame[2]
        elif frame[0] == frames.TIMED:
            for node, steps, *times in frame[2]:
                self.timings[node] = NodeTiming(steps, *(microseconds / 1e6 for microseconds in times[:3]))
        elif frame[0] == frames.TURN:
            try:
                self._take_turn(frame[2], frame[3] or None)
            except BaseException:
                self.close()
                raise

    def _take_turn(self, partition: str, after: str | None) -> None:
        choice = self._steer[partition](after)
        walk = choice if isinstance(choice, Walk) else Walk("" if choice is None else choice)
        name, drop = checks.text("a walk", walk.name), [checks.text("a signal", one) for one in walk.drop]
        self._send(
            _native.encode(frames.STEER, self._inbox.id, partition, name, drop), walk.inputs, None, None
        )

    def _raise(self) -> None:
        if self._end[0] is not None:
            raise _errors.fresh(self._end[0])

    def __iter__(self) -> Request:
        return self

    def __next__(self) -> Output:
        while not self._end:
            if self._is_output_next(self._time_left()):
                return self._inbox.take_as(Output)
        self._raise()
        raise StopIteration

    def __aiter__(self) -> Request:
        return self

    async def __anext__(self) -> Output:
        import asyncio

        while not self._end:
            if self._is_output_next(0):
                return self._inbox.take_as(Output)
            if not self._end:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._time_left()):
                        await aio.arrival(self._inbox)
        self._raise()
        raise StopAsyncIteration

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
