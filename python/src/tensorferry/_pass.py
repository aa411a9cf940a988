"""A received pass."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._objects.unpacking import unpack
from ._protocol import checks
from ._tensors import torch as _torch
from ._tensors.dtypes import Array

if TYPE_CHECKING:
    import torch  # type: ignore[import-not-found,unused-ignore]


class TensorInfo(NamedTuple):
    dtype: str  # its name in safetensors
    shape: tuple[int, ...]
    nbytes: int


class Pass(_native.Delivery, Mapping[str, Array]):
    """Named tensors and metadata. p[name] is a read-only view of shared memory.

    Leaving a with block finishes the pass; raising out of one puts it back in its
    channel, to fail at the third time. Either way, a view or a slice of one keeps
    its own tensor's bytes for as long as it lives. A pass that is merely dropped
    is finished, unless an exception dropped it.
    """

    # Comparing arrays gives no single answer, so passes are compared by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        count, size, metadata = self._totals()
        return f"<tensorferry.Pass of {count} tensors, {size} bytes, metadata {metadata or {}!r}>"

    def items(self) -> ItemsView[str, Array]:
        """Makes every view at once, which is quicker than one by one."""
        return self._all().items()

    def values(self) -> ValuesView[Array]:
        return self._all().values()

    def info(self, name: str) -> TensorInfo:
        return TensorInfo(*self._spec(name))

    def to_torch(self, device: Any = "cpu", names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """Copies all tensors, or the named ones, into new ones that are the caller's own.

        To a GPU, that is one batched upload on the current stream, and one wait for it.
        """
        library = _torch.load()
        tensors = self._allocate(
            [names] if isinstance(names, str) else names, library.empty, library.device(device)
        )
        _native.copy_out([(self, tensors)], None, True, False)
        return tensors

    def to_object(self, device: Any = None, *, allow: Iterable[Any] = ()) -> Any:
        """Returns what send_object or publish_object was given, in the caller's own memory.

        Its torch tensors go to device, or else each to the device that it left. Beyond plain
        containers, values and tensors, it builds only the classes in allow.
        """
        return unpack(self, device, allow)

    def copy_into(self, targets: Mapping[str, Any], *, stream: Any = None) -> None:
        """Copies the named tensors into existing ones, or into Blocks, of the same dtype and shape.

        Targets on a GPU are filled on stream, by default the current one, and the
        host does not wait. The pass may be closed at once: its bytes stay until the
        copy has landed.
        """
        _native.copy_out([(self, targets)], stream, False, True)

    def torch_view(self, name: str) -> torch.Tensor:
        """Returns a CPU tensor over the arena's own pages. Writing to it copies the pages
        that are written, and so changes this view alone."""
        like = self._allocate([name], _torch.load().empty, "meta")[name]
        view: torch.Tensor = _torch.wrap(self._private_bytes(name), like)
        return view

    def fail(self, reason: str) -> None:
        """Ends the pass as failed. The reason reaches the sender."""
        self._fail(checks.reason(str(reason)))
