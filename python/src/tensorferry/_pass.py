"""A received pass."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, ItemsView, Iterable, Mapping, ValuesView
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from . import _pieces, _table, _torch, _wire
from ._calls import Call
from ._connection import Connection
from ._copyout import copy_out
from ._errors import InvalidError
from ._holds import Hold
from ._memory import Array
from ._views import Views

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]

_make_view: Callable[..., Array] = np.ndarray
_memory_of = operator.attrgetter("memory")


class TensorInfo(NamedTuple):
    dtype: str  # its name in safetensors
    shape: tuple[int, ...]
    nbytes: int


@final
class Pass(Views):
    """Named tensors and metadata. p[name] is a read-only view of shared memory.

    Leaving a with block finishes the pass; raising out of one puts it back in its
    channel, to fail at the third time. Either way, a view or a slice of one keeps
    its own tensor's bytes for as long as it lives. A pass that is merely dropped
    is finished.
    """

    def __init__(self, connection: Connection, delivery: _wire.Frame, client: object) -> None:
        ident, names, specs, places, metadata, redelivered, source_id, shipment = delivery[:8]
        table, source = _table.decode(names, specs), connection.sources[source_id]
        super().__init__(
            Hold(connection, ident, len(table), source, shipment), table, places, source.readable
        )
        self.metadata: dict[str, str] = metadata or {}
        #: Whether an earlier consumer died with this pass, or raised.
        self.redelivered: bool = redelivered
        self._client = client

    def __repr__(self) -> str:
        size = sum(spec.size for spec in self._table.values())
        return f"<tensorferry.Pass of {len(self)} tensors, {size} bytes, metadata {self.metadata!r}>"

    def items(self) -> ItemsView[str, Array]:
        """Makes every view at once, which is quicker than one by one."""
        return self._all().items()

    def values(self) -> ValuesView[Array]:
        return self._all().values()

    def _all(self) -> dict[str, Array]:
        segments = list(map(self._segments.get, self._places[::2]))
        if self._table and None not in segments:
            _, _, shapes, _, dtypes = zip(*self._table.values(), strict=True)
            if all(map(operator.is_not, dtypes, itertools.repeat(None))):
                views = list(map(_make_view, shapes, dtypes, map(_memory_of, segments), self._places[1::2]))
                if self._hold.track_each(views):
                    return dict(zip(self._table, views, strict=True))
                del views
        return {name: self[name] for name in self._table}

    def info(self, name: str) -> TensorInfo:
        spec = self._spec(name)
        return TensorInfo(spec.dtype.name, spec.shape, spec.size)

    def to_torch(self, device: Any = "cpu", names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """Copies all tensors, or the named ones, into new ones that are the caller's own.

        To a GPU, that is one batched upload on the current stream, and one wait for it.
        """
        library = _torch.load()
        device = library.device(device)
        tensors = {}
        if isinstance(names, str):
            names = [names]
        for name in self._table if names is None else names:
            spec = self._spec(name)
            try:
                dtype, shape = _torch.describe(spec.dtype, spec.shape)
            except InvalidError as error:
                raise _pieces.named(name, error) from None
            tensors[name] = library.empty(shape, dtype=dtype, device=device)
        copy_out([(self, name, target) for name, target in tensors.items()], None, wait=True)
        return tensors

    def copy_into(self, targets: Mapping[str, Any], *, stream: Any = None) -> None:
        """Copies the named tensors into existing ones, or into Blocks, of the same dtype and shape.

        Targets on a GPU are filled on stream, by default the current one, and the
        host does not wait. The pass may be closed at once: its bytes stay until the
        copy has landed.
        """
        copy_out([(self, *pair) for pair in targets.items()], _torch.stream_handle(stream), wait=False)

    def torch_view(self, name: str) -> torch.Tensor:
        """Returns a CPU tensor over the arena itself, without copying.

        torch cannot mark it read-only, but its memory is: writing to it kills the
        process with a segmentation fault.
        """
        view: torch.Tensor = self._torch_view(name)
        return view

    def finish(self) -> None:
        """Ends the pass as done, and keeps its tensors. Only the first verdict counts."""
        self._conclude(_wire.FINISH)

    def fail(self, reason: str) -> None:
        """Ends the pass as failed. The reason reaches the sender."""
        self._conclude(_wire.FAIL, _wire.reason(str(reason)))

    def requeue(self) -> None:
        """Puts the pass back at the front of its channel, as if it had never been delivered."""
        self._conclude(_wire.REQUEUE)

    def release(self, *names: str) -> None:
        """Gives up the named tensors, or all, once their views have gone. It does not end the pass."""
        self._hold.withdraw([self._spec(name).position for name in names] if names else None)

    def close(self) -> None:
        """Finishes the pass, unless it has been ended, and releases it."""
        self._close(_wire.FINISH)

    def _conclude(self, verdict: int, reason: str = "", release: bool = False) -> None:
        delivery, connection = self._hold.delivery, self._hold.connection
        frame = (
            _wire.encode(_wire.END, delivery, verdict, False, reason)
            if delivery in connection.unended
            else b""
        )
        if release:
            self._hold.withdraw(None, frame)
        elif frame:
            connection.link.post(frame)
        connection.unended.discard(delivery)  # last, so that it is said again after an interrupt

    def _close(self, verdict: int) -> None:
        self._conclude(verdict, release=True)
        self._segments, self._client = {}, None

    def __enter__(self) -> Pass:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._close(verdict_after(error))

    def __del__(self) -> None:
        if getattr(self, "_client", None) is not None:
            self._close(_wire.FINISH)


class Receive(Call[list[Pass]]):
    """A call for passes. None can be finished until its caller has it: one that is dropped
    before, or whose client closes, goes back to its channel."""

    def __init__(self, connection: Connection, client: object, from_channel: bool) -> None:
        super().__init__(connection, lambda on, frame: [Pass(on, one, client) for one in frame[2]])
        self._from_channel = from_channel

    def take(self) -> list[Pass]:
        passes = super().take()
        if self._from_channel:
            self.connection.check()
            self.connection.unended.update([one._hold.delivery for one in passes])
        return passes


def verdict_after(error: BaseException | None) -> int:
    """Returns the verdict on passes that were open when a with block, or the program, ended."""
    clean = (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    )
    return _wire.FINISH if clean else _wire.ABANDON
