"""An unpickler that runs no code of the sender's.

Limiting find_class is not enough: an extension code can bypass it, and BUILD sets attributes on
whatever it meets, a class included. Only pickle's Python unpickler lets each opcode be checked.
"""

from __future__ import annotations

import enum
import io
import pickle
import pickletools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NoReturn

from .._errors import Error, InvalidError
from .allowed import MISSING, Allowed, full_name, name_of
from .arrival import Arrival


def _not_allowed(names: Iterable[str]) -> InvalidError:
    return InvalidError(
        f"the object needs {', '.join(names)}; add to allow= those that its sender may call with any arguments"
    )


def _named_globals(data: bytes) -> Iterator[tuple[str, str]]:
    """Yields the modules and names in a pickle, without running it. It only serves to word an error."""
    memo: dict[int, Any] = {}
    previous = last = None
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = last
        elif opcode.name == "STACK_GLOBAL" and isinstance(previous, str) and isinstance(last, str):
            yield previous, last
        if opcode.name not in ("MEMOIZE", "FRAME"):
            previous = last
            last = memo.get(argument) if opcode.name.endswith("GET") else argument  # type: ignore[arg-type]


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {}
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]

    def __init__(self, data: bytes, arrival: Arrival, allowed: Allowed) -> None:
        super().__init__(io.BytesIO(data))
        self._data = data
        self._arrival = arrival
        self._allowed = allowed
        # Both are by id, and keep their values so that no id is used again.
        self._globals: dict[int, object] = {}
        self._callable: dict[int, object] = {}
        self._fillable: set[type] = set()

    def find_class(self, module: str, name: str) -> Any:
        found = self._arrival.replacement(module, name) or self._allowed.find(module, name)
        if found is MISSING:
            raise _not_allowed(self._all_missing(full_name(module, name)))
        self._globals[id(found)] = found
        if self._allowed.may_call(module, name):
            self._callable[id(found)] = found
        return found

    def _all_missing(self, first: str) -> list[str]:
        named = set(_named_globals(self._data))
        return sorted({first, *(full_name(*pair) for pair in named if self._allowed.find(*pair) is MISSING)})

    def check_call(self, function: Any) -> None:
        if id(function) not in self._callable:
            called = name_of(function) if isinstance(function, type) else f"a {name_of(type(function))}"
            raise InvalidError(f"the object's pickle calls {called}, which is not in allow=")

    def check_fill(self, target: object) -> None:
        kind = type(target)
        if id(target) in self._globals or issubclass(kind, (type, enum.Enum)):
            raise InvalidError(f"the object's pickle tries to change {target!r}, which it did not make")
        if kind not in self._fillable:
            if not self._allowed.may_fill(kind):
                raise _not_allowed([name_of(kind)])
            self._fillable.add(kind)

    def load_bytearray(self) -> None:
        """Pickle's own would allocate whatever size the sender claims."""
        size = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(size)))


def _operation(code: int) -> Callable[[_Unpickler], None]:
    """Returns pickle's own operation for an opcode, behind the check that it needs."""
    opcode = bytes([code])
    run: Callable[[Any], None] | None = pickle._Unpickler.dispatch.get(code)

    def refuse(_: _Unpickler) -> NoReturn:
        known = pickletools.code2op.get(chr(code))  # type: ignore[attr-defined,unused-ignore]
        raise InvalidError(
            f"the object's pickle has the opcode {known.name if known else code}, which is refused"
        )

    if run is None or opcode in _REFUSED:
        return refuse
    if opcode == pickle.BYTEARRAY8:
        return _Unpickler.load_bytearray
    check = _CHECKS.get(opcode)
    if check is None:
        return run

    def checked(unpickler: _Unpickler) -> None:
        check(unpickler)
        run(unpickler)

    return checked


_REFUSED = pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.INST, pickle.OBJ, pickle.PERSID, pickle.BINPERSID
_CHECKS: dict[bytes, Callable[[_Unpickler], None]] = {
    pickle.REDUCE: lambda u: u.check_call(u.stack[-2]),
    pickle.NEWOBJ: lambda u: u.check_call(u.stack[-2]),
    pickle.NEWOBJ_EX: lambda u: u.check_call(u.stack[-3]),
    pickle.BUILD: lambda u: u.check_fill(u.stack[-2]),
    pickle.APPEND: lambda u: u.check_fill(u.stack[-2]),
    pickle.SETITEM: lambda u: u.check_fill(u.stack[-3]),
    pickle.APPENDS: lambda u: u.check_fill(u.metastack[-1][-1]),
    pickle.SETITEMS: lambda u: u.check_fill(u.metastack[-1][-1]),
    pickle.ADDITEMS: lambda u: u.check_fill(u.metastack[-1][-1]),
}
_Unpickler.dispatch.update({code: _operation(code) for code in range(256)})


def load(data: bytes, arrival: Arrival, allowed: Allowed) -> Any:
    try:
        return _Unpickler(data, arrival, allowed).load()
    except Error:
        raise
    except Exception as error:
        raise InvalidError(f"the object cannot be built: {type(error).__name__}: {error}") from error
