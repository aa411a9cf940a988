"""What a pickle may name: plain containers and values, tensors, and what the receiver allows."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._errors import InvalidError
from .._tensors import torch as _torch
from . import rebuild


def _names(by_module: dict[str, str]) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for module, names in by_module.items() for name in names.split())


#: A pickle may call these, with any arguments.
_CALLABLE = _names(
    {
        "builtins": "complex range slice",
        "collections": "Counter OrderedDict defaultdict deque",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "pathlib": "PosixPath PurePosixPath",
        "types": "SimpleNamespace",
        "uuid": "UUID",
        "torch": "Size",
        "torch._utils": "_rebuild_meta_tensor_no_storage _rebuild_parameter _rebuild_parameter_with_state",
        "torch.serialization": "_get_layout",
        rebuild.__name__: "tensor inline device torch_tensor subclass sparse storage "
        "numpy_dtype numpy_array numpy_scalar numpy_text transposed",
    }
)

#: A pickle may only refer to these, as in defaultdict(list). A call of str could import a codec.
_VALUES = _names(
    {
        "builtins": "Ellipsis NotImplemented bool bytearray bytes dict float frozenset int list set str tuple",
        "torch": "Tensor",
    }
)

#: A pickle may add items or state to instances of these.
_FILLABLE = _names(
    {
        "builtins": "dict list set",
        "collections": "Counter OrderedDict defaultdict deque",
        "types": "SimpleNamespace",
        "uuid": "UUID",
    }
)

#: Allowing one of these classes also allows a private record that its instances have.
_PRIVATE_PARTS = {"tensordict._td.TensorDict": "tensordict.utils._LockedSchema"}

#: One module has both names: a spawned child's main module, and pathlib in Python 3.13.
_ALIASES = {"__mp_main__": "__main__", "pathlib._local": "pathlib"}

MISSING = object()


def full_name(module: str, name: str) -> str:
    return f"{_ALIASES.get(module, module)}.{name}"


def name_of(item: Any) -> str:
    return full_name(item.__module__, item.__qualname__)


@functools.lru_cache(maxsize=256)
def _resolve(name: str) -> object:
    """Imports what the receiver has named. Each failed guess at its module is slow."""
    return pkgutil.resolve_name(name)


def _library_constant(module: str, name: str) -> object:
    """Finds a dtype or its like. vars keeps a library's __getattr__ from importing anything."""
    if module == "numpy":
        found = vars(np).get(name)
        return found if isinstance(found, type) and issubclass(found, np.generic) else MISSING
    if module == "torch":
        torch = _torch.load()
        found = vars(torch).get(name.removeprefix("torch."))
        return found if isinstance(found, (torch.dtype, torch.qscheme, torch.memory_format)) else MISSING
    return MISSING


class Allowed:
    """Looks names up whole, in tables. No name of the sender's is imported or followed."""

    def __init__(self, allow: Iterable[Any]) -> None:
        self._given: dict[str, Any] = {}
        is_single = isinstance(allow, (str, type)) or not isinstance(allow, Iterable)
        for item in [allow] if is_single else allow:
            self._add(item)
        for name in _PRIVATE_PARTS.keys() & self._given.keys():
            with contextlib.suppress(InvalidError):  # older releases lack it
                self._add(_PRIVATE_PARTS[name])

    def _add(self, item: Any) -> None:
        if isinstance(item, str):
            try:
                self._given[item] = _resolve(item)
            except (ImportError, AttributeError, ValueError) as error:
                raise InvalidError(f"allow= has {item!r}, which cannot be found: {error}") from error
        elif hasattr(item, "__qualname__") and hasattr(item, "__module__"):
            self._given[name_of(item)] = item
        else:
            raise InvalidError(f"allow= takes classes, functions and their full names, not {item!r}")

    def find(self, module: str, name: str) -> object:
        """Returns what a pickle's name stands for, or MISSING."""
        full = full_name(module, name)
        if full in self._given:
            return self._given[full]
        if full in _CALLABLE or full in _VALUES:
            known_module, _, known_name = full.rpartition(".")
            return getattr(importlib.import_module(known_module), known_name)
        return _library_constant(module, name)

    def may_call(self, module: str, name: str) -> bool:
        full = full_name(module, name)
        return full in self._given or full in _CALLABLE

    def may_fill(self, kind: type) -> bool:
        return name_of(kind) in _FILLABLE or kind in self._given.values()
