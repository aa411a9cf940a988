"""How NumPy's objects are pickled. NotImplemented leaves one to NumPy's own way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import InvalidError
from .._tensors import dtypes
from .._tensors.dtypes import Array
from . import places, rebuild

#: It puts a tensor from a place into the pass, and returns what stands for it in the pickle.
Add = Callable[[str, Any], Any]


def reduce_array(array: Array, add: Add) -> Any:
    if array.dtype.hasobject or not array.itemsize:
        return NotImplemented
    if array.ndim > 1 and array.flags.fnc:
        return rebuild.transposed, (array.T,)
    try:
        dtypes.from_numpy(array.dtype)
    except InvalidError:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return rebuild.numpy_array, (data, array.dtype, array.shape)
    return add(places.NUMPY, array)


def reduce_scalar(scalar: np.generic) -> Any:
    dtype = scalar.dtype
    if type(scalar) is not dtype.type or dtype.hasobject:
        return NotImplemented
    if isinstance(scalar, np.character):  # an array would drop its trailing zeros
        text: Any = scalar
        return rebuild.numpy_text, (text[:],)
    return (rebuild.numpy_scalar, (scalar.tobytes(), dtype)) if dtype.itemsize else NotImplemented


def reduce_dtype(dtype: np.dtype[Any]) -> Any:
    """Describes a dtype to its constructor, which checks what __setstate__ would believe."""
    if dtype.metadata is not None or dtype.type.__module__ != "numpy" or dtype.type is np.record:
        return NotImplemented
    if dtype.subdtype:
        return rebuild.numpy_dtype, (dtype.subdtype,)
    if dtype.fields is None or dtype.names is None:
        return rebuild.numpy_dtype, (dtype.str,)
    if dtype.type is not np.void:
        return NotImplemented
    fields = [(*dtype.fields[name], None) for name in dtype.names]
    description = {
        "names": dtype.names,
        "formats": [field[0] for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }
    return rebuild.numpy_dtype, (description,)
