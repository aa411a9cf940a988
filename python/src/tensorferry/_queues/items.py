"""An item of a queue as a pass."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _objects
from .._objects import places
from .._pass import Pass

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


def take(received: Pass, device: Any) -> Any:
    """Returns a pass's item, and ends the pass. The item stays in the queue if its tensors cannot
    be copied, or on an interrupt. One that cannot be unpickled is gone, as in multiprocessing."""
    load = None
    try:
        load = _objects.copy_out(received, device, _objects.TRUSTED)
        return load()
    except BaseException as error:
        if (load is None and places.PICKLE in received) or not isinstance(error, Exception):
            received.requeue()
        raise
    finally:
        received.close()
