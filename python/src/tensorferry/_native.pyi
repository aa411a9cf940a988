"""All that the client does for each tensor and each pass. Its sources are in python/native.

A timeout is in seconds, and None waits for ever. A wait releases the GIL and runs signal handlers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from numpy.typing import NDArray

from ._errors import Error
from ._pass import Pass
from ._reservation import Reservation
from ._values import Message

_T = TypeVar("_T")
_Frame: TypeAlias = tuple[Any, ...]

def encode(*fields: object) -> bytes:
    """Returns the body of a frame, for a send to enclose."""

def decode(body: bytes, /) -> _Frame: ...
def seconds(what: str, value: float | None, /) -> float | None:
    """Checks a time-out or a ttl. None and infinity mean for ever."""

def check_tensor(value: object, /) -> None:
    """Raises InvalidError if the value cannot be sent."""

def copy_out(copies: list[tuple[Any, Mapping[str, Any]]], stream: Any, wait: bool, used: bool, /) -> None:
    """Copies tensors of passes into their targets, in one batch for each device. wait is whether
    to wait for a GPU, and used whether autograd may have seen the targets."""

def gpu_uuid(ordinal: int, /) -> str: ...
def warm_up_gpus() -> None:
    """Has the kernels loaded, in the background, on each GPU that the program uses already."""

def before_fork() -> None:
    """Has the next fork of this thread give the child holds of its own on what it inherits."""

def after_fork_in_parent() -> None: ...
def after_fork_in_child() -> None: ...
def before_hard_exit(status: int, /) -> None:
    """Sends the verdicts that were left to the exit status."""

def report_unasked_failures() -> None:
    """Logs the failures of sends that did not block, for which nobody has asked."""

class Connection:
    """One connection to one life of a worker."""

    gpu: str
    #: The seconds after which a send that waits logs why.
    slow_after: float
    def __new__(cls, path: bytes, worker: str, pass_type: type, reservation_type: type, /) -> Self: ...
    @property
    def worker(self) -> str: ...
    @property
    def ended(self) -> bool: ...
    def send(
        self,
        client: object,
        timeout: float | None,
        block: bool,
        stream: Any,
        to: str | Sequence[str],
        tensors: Mapping[str, Any],
        metadata: Mapping[str, str] | None,
        ttl: float | None,
        key: str | None,
        enclosed: bytes | None,
        traceparent: str | None = None,
        /,
    ) -> Send: ...
    def send_batch(
        self, client: object, timeout: float | None, block: bool, stream: Any, messages: Iterable[Message], /
    ) -> Send: ...
    def call(self, timeout: float | None, kind: int, /, *fields: object) -> Inbox:
        """Posts a request that has one answer. Dropping its inbox withdraws it."""

    def reserve(self, timeout: float | None, tensors: Mapping[str, Any], /) -> Inbox: ...
    def post(self, *fields: object) -> None:
        """Posts a frame. It never blocks, and a finalizer may call it."""

    def next_id(self) -> int: ...
    def check_may_wait(self) -> None:
        """Raises Error on the background thread, which cannot wait for its own work."""

    def inbox(self) -> Inbox:
        """Returns an inbox for all answers to a new id."""

    def greeting(self) -> Inbox:
        """Returns an inbox for the frames that have no id."""

    def serve(self) -> bool:
        """Is the background thread. It returns True if the worker has gone, and False at the end."""

    def close(self, failed: bool | None, linger: float | None, /) -> None:
        """Waits for sends to be accepted, gives open passes their verdict, and fails all that waits."""

    def has_open_passes(self) -> bool: ...
    def abandon(self, candidate: object, /) -> None:
        """Puts an open pass of this connection back as redelivered, and ignores anything else."""

    def await_gpu(self, timeout: float | None, /) -> bool:
        """Waits until no copy that was queued on a stream keeps a tensor, and reports whether none does."""

    def retire(self) -> None:
        """Closes a connection that serves only adopted holds, once those have gone."""

    def hang_up(self) -> None:
        """Closes a connection that has no background thread."""

    def orphans(self) -> dict[int, str]:
        """Returns the peers whose bytes are held through this worker, by source."""

    def adopt(self, lost: Connection, source: int, /) -> list[Inbox]:
        """Moves a source's holds here, to the worker that owns their bytes."""

    def close_pipes(self, source: int, /) -> None: ...

class Inbox:
    """The answers to a request, as frames in which each delivery has become a Pass.
    A failure of the connection is the frame (0, failure)."""

    @property
    def id(self) -> int: ...
    def reply(self) -> _Frame: ...
    def reservation(self, client: object, /) -> Reservation: ...
    def one_pass(self, client: object, /) -> Pass: ...
    def passes(self, client: object, /) -> list[Pass]: ...
    def peek(self, timeout: float | None, /) -> _Frame | None: ...
    def get(self, timeout: float | None, /) -> _Frame | None: ...
    def take_as(self, make: Callable[[_Frame, object], _T], /) -> _T:
        """Takes the first frame. It comes back if an exception drops the second argument of make."""

    def put(self, frame: _Frame, /) -> None: ...
    def watch(self, callback: Callable[[], object], /) -> bool:
        """Has the background thread call back when a frame comes. False means that one is there."""

    def unwatch(self, callback: Callable[[], object], /) -> None: ...
    def close(self) -> None:
        """Drops its frames, and takes no more."""

class Send:
    """A send. Its steps are 0 for staged, 1 for accepted and 2 for done."""

    def wait(self, step: int, timeout: float | None, /) -> bool: ...
    def error(self, step: int, /) -> Error | None: ...
    def watch(self, step: int, callback: Callable[[], object], only_on_failure: bool, /) -> bool:
        """Has the background thread call back when a step ends. False means that it has ended."""

    def follow(self, inbox: Inbox, /) -> None:
        """Has a bare Progress frame put into the inbox when the send is done."""

    def cancel(self) -> None: ...
    def interrupt(self) -> None:
        """Gives the send up, unless it has been accepted."""

    def copied(self) -> tuple[int, int]: ...

class Views:
    def __getitem__(self, name: str, /) -> NDArray[Any]:
        """Returns a view of the named tensor. Nothing is copied."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[str]: ...
    def __contains__(self, name: object, /) -> bool: ...
    def __enter__(self) -> Self: ...
    def raw(self, name: str) -> NDArray[Any]:
        """Returns a view of the named tensor's bytes, whatever its dtype."""

    def _private_bytes(self, name: str, /) -> NDArray[Any]: ...
    def _all(self) -> dict[str, NDArray[Any]]: ...
    def _spec(self, name: str, /) -> tuple[str, tuple[int, ...], int]: ...
    def _totals(self) -> tuple[int, int, dict[str, str] | None]: ...
    def _allocate(self, names: Iterable[str] | None, empty: Any, device: Any, /) -> dict[str, Any]: ...

class Delivery(Views):
    metadata: dict[str, str]
    @property
    def traceparent(self) -> str | None:
        """The W3C traceparent with which to continue the pass's trace, if it has one."""

    @property
    def redelivered(self) -> bool:
        """Whether an earlier consumer died with this pass, or raised."""

    def finish(self) -> None:
        """Ends the pass as done, and keeps its tensors. Only the first verdict counts."""

    def requeue(self) -> None:
        """Puts the pass back at the front of its channel, as if it had never been delivered."""

    def release(self, *names: str) -> None:
        """Gives up the named tensors, or all, once their views have gone. It does not end the pass."""

    def close(self) -> None:
        """Finishes the pass, unless it has been ended, and releases it."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None, /
    ) -> None: ...
    def _fail(self, reason: str, /) -> None: ...

class Space(Views):
    def abort(self) -> None:
        """Gives the space back, once its views have gone. After send it does nothing."""

    def __exit__(self, *_: object) -> None: ...
    def _send(
        self,
        to: str | Sequence[str],
        metadata: Mapping[str, str] | None,
        ttl: float | None,
        key: str | None,
        timeout: float | None,
        block: bool,
        traceparent: str | None,
        /,
    ) -> Send: ...

class Guard:
    """It puts the list's pass back if an exception drops it."""

    def __init__(self, current: list[Any], /) -> None: ...
