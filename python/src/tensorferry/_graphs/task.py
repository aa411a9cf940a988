"""One request in a node's batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, final

import numpy as np

from .._errors import InvalidError, NotFoundError
from .._protocol import checks, frames
from .._tensors import torch as _torch
from . import ownership
from .result import Layers, Result


@final
class Task:
    """One request in a node's batch. task[name] is an input."""

    def __init__(
        self, result: Result, order: frames.Frame, params: bytes, resources: Mapping[str, bytes]
    ) -> None:
        #: The request's id, and the parameters that it came with.
        self.id: str = order[0]
        self.params = params
        #: What earlier steps have attached to the request, by name.
        self.resources = resources
        #: It has no inputs, and is in the batch only because it is in that of the group's other ranks.
        self.failed: bool = order[5]
        #: What the node's load function has returned for these layers, or None.
        self.loaded: Any = None
        self._duty, self._order, self._result = result.duty, order, result
        self._chunks: frames.Frame = ()
        self._inputs: list[list[Any]] = []
        self._shared: dict[int, list[int]] = {}  # by input, the positions that something else needs too

    def __repr__(self) -> str:
        return f"<tensorferry.Task of request {self.id} at node {self._duty.node!r}, loops {self.loops}>"

    @property
    def traceparent(self) -> str | None:
        """The W3C traceparent with which to continue the request's trace, if it has one."""
        given: str = self._order[9] if len(self._order) > 9 else ""
        return given or None

    @property
    def walk(self) -> str:
        return self._duty.walk

    @property
    def loops(self) -> dict[str, int]:
        """The iterations of the loops around the node, outermost first."""
        return dict(zip(self._duty.loops, self._order[4], strict=False))

    @property
    def rank(self) -> int:
        """This runner's rank in its group."""
        return self._duty.rank

    @property
    def ranks(self) -> int:
        """The size of the group."""
        return self._duty.ranks

    @property
    def layers(self) -> Layers:
        """This runner's part of a node that states its layers."""
        return self._duty.layers

    def _index(self, name: str) -> int:
        if name not in self._duty.inputs:
            raise NotFoundError(
                f"node {self._duty.node!r} has no input {name!r}, only {list(self._duty.inputs)}"
            )
        if self.failed:
            raise InvalidError(f"request {self.id} has failed, and has no inputs; look at task.failed first")
        return self._duty.inputs[name]

    def _unshare(self, index: int) -> list[Any]:
        """Returns an input's tensors, with copies in place of those that something else needs."""
        tensors = self._inputs[index]
        for position in self._shared.get(index, ()):
            tensors[position] = ownership.duplicate(tensors[position])
        self._shared.pop(index, None)
        return tensors

    def tensors(self, name: str) -> list[Any]:
        """Returns the list of tensors that fills an input, or a chunk's items."""
        return list(self._unshare(self._index(name)))

    def __getitem__(self, name: str) -> Any:
        """Returns an input's one tensor, or a chunk's items stacked on a new first axis.
        An empty list gives None."""
        index = self._index(name)
        tensors = self._inputs[index]
        if not tensors:
            return None
        if self._duty.streams[index]:
            return (
                np.stack(tensors)
                if isinstance(tensors[0], (np.ndarray, np.generic))
                else _torch.load().stack(tensors)
            )
        if len(tensors) > 1:
            raise InvalidError(f"input {name!r} is a list of {len(tensors)} tensors; use task.tensors()")
        return tensors[0]

    def final(self, name: str) -> bool:
        """Says whether a stream's chunk is its last."""
        return bool(self._chunks[self._index(name)][3])

    def overlap(self, name: str) -> int:
        """Says how many of a chunk's items were in an earlier one."""
        return int(self._chunks[self._index(name)][4])

    def stop(self, loop: str | None = None) -> None:
        """Stops a loop for this request, after its current iteration: by default, the innermost."""
        if loop is None and not self._duty.loops:
            raise InvalidError(f"node {self._duty.node!r} is in no loop of walk {self.walk!r}")
        self._result.stops.append(self._duty.loops[-1] if loop is None else checks.text("a loop", loop)[:255])

    def attach(self, name: str, value: bytes | str) -> None:
        """Gives the request a value, such as the KV blocks that the runner holds for it. The value reaches
        the request's later steps and its status, if this task succeeds. An empty value removes the name."""
        if not isinstance(value, (bytes, str)):
            raise InvalidError(f"resource {name!r} must be bytes or a str, not {type(value).__name__}")
        checks.text("a resource's name", name).encode()  # so that what is not Unicode is refused here
        self._result.attach(name, value.encode() if isinstance(value, str) else value)

    def fail(self, reason: object) -> None:
        """Fails this request alone. The reason reaches its client."""
        if not self.failed:
            self._result.fail(str(reason))

    def not_yet(self) -> None:
        """Puts the request off. It is offered again when another is gone, or after 5 ms."""
        if self._result.outcome == frames.TASK_DONE:
            self._result.outcome = frames.TASK_NOT_YET

    def _check_unchanged(self) -> None:
        """Fails a request that was put off, and whose inputs could not be offered again as they were."""
        for name, tensors in zip(self._duty.inputs, self._inputs, strict=True):
            if any(map(ownership.is_changed, tensors)):
                self.fail(f"it changed input {name!r} in place, and then put the request off")
