"""An item of a queue as a pass."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from queue import Empty
from typing import Any

from .. import _objects
from .._errors import Timeout
from .._io.session import Session
from .._objects import places
from .._protocol import frames

_SMALL = 16 << 10
_REGISTERED: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_latest: tuple[dict[type, Any], dict[type, Any]] = {}, {}  # what was registered, and the part of it to use


def _reducers() -> dict[type, Any]:
    """Returns what lets multiprocessing send connections and their like. torch's reducers
    for tensors and storages are left out, since they would share the sender's memory."""
    global _latest
    if _latest[0] != _REGISTERED:
        registered = dict(_REGISTERED)
        ours = ("reduce_tensor", "reduce_storage", "reduce_typed_storage", "reduce_typed_storage_child")
        _latest = registered, {k: f for k, f in registered.items() if getattr(f, "__name__", "") not in ours}
    return _latest[1]


def pack(item: object) -> tuple[dict[str, Any], str | None]:
    """Returns the tensors to send, and the UUID of the GPU that they are on, if any."""
    tensors = _objects.pack(item, _reducers())
    return tensors, _objects.gpu_of(tensors) if len(tensors) > 1 else None


def is_small(tensors: dict[str, Any]) -> bool:
    return len(tensors) == 1 and tensors[places.PICKLE].size <= _SMALL


def take(session: Session, channel: str, timeout: float | None, device: Any) -> Any:
    """Returns the next item, or raises Empty. The item stays in the queue if its tensors cannot be
    copied, or on an interrupt. One that cannot be unpickled is gone, as in multiprocessing."""
    connection = session.connection()  # a forked child connects now, and not within the timeout
    load = None
    try:
        received = connection.call(timeout, frames.RECV, channel, 1).one_pass(session)
    except Timeout:
        raise Empty from None
    # No call may come between the two blocks: its interrupt would leave the pass to the traceback.
    try:
        load = _objects.copy_out(received, device, _objects.TRUSTED)
        return load()
    except BaseException as error:
        if (load is None and places.PICKLE in received) or not isinstance(error, Exception):
            received.requeue()
        raise
    finally:
        received.close()
