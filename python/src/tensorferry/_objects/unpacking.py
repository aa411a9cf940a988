"""Turning a pass back into its object."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import _native
from .._errors import InvalidError
from . import places
from .allowed import Allowed
from .arrival import Arrival

#: In place of a list of classes, this lets the pickle run anything.
TRUSTED: Any = object()


class _TrustingUnpickler(pickle.Unpickler):
    arrival: Arrival

    def find_class(self, module: str, name: str) -> Any:
        return self.arrival.replacement(module, name) or super().find_class(module, name)


def unpack(received: _native.Delivery, device: Any, allow: Any) -> Any:
    """Returns the object in the caller's own memory, after which the pass may be closed.

    Its torch tensors go to device, or with None, each to the device that it left.
    """
    return copy_out(received, device, allow)()


def copy_out(received: _native.Delivery, device: Any, allow: Any) -> Callable[[], Any]:
    """Is the first half of unpack. It copies the tensors, and returns the function that reads the pickle."""
    if places.PICKLE not in received:
        raise InvalidError("this pass has no object; it did not come from send_object or publish_object")
    data: Any = received.raw(places.PICKLE)
    if allow is not TRUSTED:
        from . import restricted  # pickletools is slow to import, and a Queue does not need it

        allowed = Allowed(allow)
        return partial(restricted.load, data.tobytes(), Arrival(received, device), allowed)
    if len(received) == 1:
        return partial(pickle.loads, data)
    unpickler = _TrustingUnpickler(io.BytesIO(data))
    unpickler.arrival = Arrival(received, device)
    return unpickler.load
