"""A request to a graph, as its client sees it.

An interrupt may come after any call, and must lose nothing. So a frame stays in the inbox until
it has had its effect, and an output leaves it with a claim, which puts it back if an exception
drops it. No local variable may have a claim, since a traceback would keep it from being dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from .. import _errors, _native
from .._errors import Error, ExpiredError, InvalidError, Timeout, TooLargeError
from .._io.deadline import Deadline
from .._io.session import Session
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


class StreamUsage(NamedTuple):
    """How many items a stream has been given, and how many of them its reader has consumed."""

    items: int
    consumed: int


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
        self._claim = claim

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


class _Gathered(dict[str, list[Array]]):
    """What Request.result returns: a dict that has the claims of its outputs."""

    __slots__ = ("_claims",)
    _claims: list[object]

    def _add(self, frame: frames.Frame, claim: object) -> object:
        output = Output(frame, None)
        self.setdefault(output.name, []).extend(output.tensors)
        return claim

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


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
        #: Once it has ended: the new tokens of each "NODE.OUTPUT", the use of each stream "NODE.INPUT",
        #: and what its runners have attached.
        self.tokens: dict[str, int] = {}
        self.streams: dict[str, StreamUsage] = {}
        self.resources: dict[str, bytes] = {}
        self._session, self._steer, self._timeout = session, steer, timeout
        self._deadline = Deadline(timeout, session.current.worker)
        self._id = ""
        self._pass: _native.Send | None = None  # which is done when the request is
        self._end: list[Error | None] = []
        # The Turn frame that is being answered, the walk that was chosen, and its send once that has begun.
        self._turn: tuple[frames.Frame, str | Walk | None, list[_native.Send]] | None = None
        self._connection = session.connection(timeout)
        self._inbox = self._connection.inbox()

    @property
    def id(self) -> str:
        """The name by which runners and status know it."""
        if not self._id and (frame := self._inbox.peek(0)) and frame[0] == frames.SUBMITTED:
            self._id = frame[2]
        return self._id

    def _begin(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        params: bytes | str,
        timings: bool,
        stream: Any,
        traceparent: str | None,
    ) -> None:
        if not isinstance(params, (bytes, str)):
            raise InvalidError(f"params must be bytes or a str, not {type(params).__name__}")
        params = params.encode() if isinstance(params, str) else params
        if len(params) > frames.MAX_PARAMS:
            raise TooLargeError(f"params take {len(params)} bytes, above the limit of {frames.MAX_PARAMS}")
        partitions = [checks.text("a partition", name) for name in self._steer]
        frame = _native.encode(frames.SUBMIT, self._inbox.id, graph, params, partitions, bool(timings))
        try:
            self._pass = self._connection.send(
                self._session,
                self._timeout,
                True,
                stream,
                (),
                inputs,
                None,
                self._timeout,
                None,
                frame,
                traceparent,
            )
        except Error as error:
            raise _own(error) or error from None
        self._pass.follow(self._inbox)

    def cancel(self) -> None:
        """Asks for the request to end. Iterating then raises CancelledError, unless it had ended."""
        if self._pass is not None:
            self._pass.cancel()

    def close(self) -> None:
        """Cancels the request if it is still running, and drops the outputs that were not taken."""
        self.cancel()
        closed = "closed", "the request is closed"
        self._end = self._end or [_errors.decode(closed)]
        if hasattr(self, "_inbox"):  # else the connection had ended
            self._id = self.id
            self._inbox.close()
            self._inbox.put((frames.NO_ANSWER, closed))  # for a thread that waits

    __del__ = close

    def result(self) -> dict[str, list[Array]]:
        """Waits for the end, and returns the tensors of the outputs not yet taken, by name and in order."""
        gathered = _Gathered()
        makers = (gathered._add for _ in iter(self._await_output, False))
        gathered._claims = list(map(self._inbox.take_as, makers))
        return gathered

    def _await_output(self) -> bool:
        """Waits until an output is first in the inbox, and returns False if none will come."""
        while not self._is_output_next():
            if self._end:
                self._raise()
                return False
            if self._inbox.peek(self._deadline.max_silence()) is None:
                self._give_up()
        return True

    def _is_output_next(self) -> bool:
        """Handles the frames that have come, up to the next output. One that was put back precedes the end."""
        while (frame := self._inbox.peek(0)) is not None:
            if frame[0] == frames.OUTPUT:
                return True
            if self._end:
                break
            self._handle(frame)
        return False

    def _give_up(self) -> None:
        self.cancel()
        self._end = self._end or [self._deadline.error()]

    def _handle(self, frame: frames.Frame) -> None:
        if frame[0] == frames.NO_ANSWER:
            self._end = [_errors.decode(frame[1])]
            return
        if frame[0] == frames.PROGRESS and self._pass is not None:
            self._end = [_own(self._pass.error(frames.DONE))]
            return
        if frame[0] == frames.SUBMITTED:
            self._id = frame[2]
        elif frame[0] == frames.ACCOUNT:
            self._take_account(frame)
        elif frame[0] == frames.TURN:
            try:
                self._take_turn(frame)
            except Exception:
                self.close()
                raise
        self._inbox.get(0)
        self._turn = None

    def _take_account(self, frame: frames.Frame) -> None:
        for node, steps, *times in frame[2]:
            self.timings[node] = NodeTiming(steps, *(microseconds / 1e6 for microseconds in times[:3]))
        tokens, streams, resources, *_ = frame[3] if len(frame) > 3 else ((), (), ())
        self.tokens = {one[0]: one[1] for one in tokens}
        self.streams = {one[0]: StreamUsage(*one[1:3]) for one in streams}
        self.resources = {one[0]: one[1] for one in resources}

    def _take_turn(self, frame: frames.Frame) -> None:
        """Answers a Turn once. After an interrupt, it goes on from where it was."""
        partition, after = frame[2:4]
        if self._turn is None or self._turn[0] is not frame:
            self._turn = frame, self._steer[partition](after or None), []
        _, choice, sends = self._turn
        if not sends:
            walk = choice if isinstance(choice, Walk) else Walk("" if choice is None else choice)
            name, drop = checks.text("a walk", walk.name), [checks.text("a signal", one) for one in walk.drop]
            steer = _native.encode(frames.STEER, self._inbox.id, partition, name, drop)
            arguments = self._session, self._timeout, False, None, (), walk.inputs, None, None, None, steer
            # No bytecode runs between making the send and storing it, and so no interrupt comes.
            sends.extend(itertools.starmap(self._connection.send, [arguments]))
        if not sends[0].wait(frames.ACCEPTED, self._deadline.max_silence()):
            sends[0].interrupt()
            self._give_up()
        elif error := _own(sends[0].error(frames.ACCEPTED)):
            raise error

    def _raise(self) -> None:
        if self._end[0] is not None:
            raise _errors.fresh(self._end[0])

    def __iter__(self) -> Request:
        return self

    def __next__(self) -> Output:
        if not self._await_output():
            raise StopIteration
        return self._inbox.take_as(Output)

    def __aiter__(self) -> Request:
        return self

    async def __anext__(self) -> Output:
        while not self._is_output_next():
            if self._end:
                self._raise()
                raise StopAsyncIteration
            if not await self._deadline.arrival(self._inbox):
                self._give_up()
        return self._inbox.take_as(Output)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
