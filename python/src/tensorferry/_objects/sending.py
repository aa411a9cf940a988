"""Packing for a client's send."""

from __future__ import annotations

import pickle
from typing import Any

from .._errors import InvalidError
from .packing import pack


def tensors_of(obj: object, gpu: str) -> dict[str, Any]:
    """Is pack, with this package's error for what pickle refuses."""
    try:
        return pack(obj, None, gpu)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidError(f"the object cannot be pickled: {error}") from error
