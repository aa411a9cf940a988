"""One request in a node's batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, final

import numpy as np

from .._errors import InvalidError, NotFoundError
from .._protocol import checks, frames
from .._tensors import torch as _torch


class Duty(NamedTuple):
    """A node in one walk, as the worker describes it."""

    node: str
    walk: str
    loops: list[str]
    inputs: dict[str, int]
    streams: list[bool]
    outputs: dict[str, int]
    axes: list[int]  # by output; -1 unless it is sharded
    rank: int
    ranks: int
    speculates: bool

    @classmethod
    def read(cls, duty: Mapping[str, Any]) -> Duty:
        inputs, outputs = (
            {name: i for i, name in enumerate(duty[key] or ())} for key in ("inputs", "outputs")
        )
        axes = [axis - 1 for axis in duty["axes"] or ()]
        loops, streams = duty["loops"] or [], duty["streams"] or []
        group = duty["rank"], duty["ranks"], duty["speculates"]
        return cls(duty["node"], duty["walk"], loops, inputs, streams, outputs, axes, *group)


@final
class Task:
    """One request in a node's batch. task[name] is an input."""

    def __init__(self, duty: Duty, order: frames.Frame, params: bytes) -> None:
        #: The request's id, and the parameters that it came with.
        self.id: str = order[0]
        self.params = params
        #: It has no inputs, and is in the batch only because it is in that of the group's other ranks.
        self.failed: bool = order[5]
        self._duty, self._order = duty, order
        self._chunks: frames.Frame = ()
        self._inputs: list[list[Any]] = []
        self._outputs: list[list[Any] | None] = []
        self._outcome = frames.TASK_SKIPPED if self.failed else frames.TASK_DONE
        self._reason = ""
        self._stops: list[str] = []

    def __repr__(self) -> str:
        return f"<tensorferry.Task of request {self.id} at node {self._duty.node!r}, loops {self.loops}>"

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

    def _index(self, name: str) -> int:
        if name not in self._duty.inputs:
            raise NotFoundError(
                f"node {self._duty.node!r} has no input {name!r}, only {list(self._duty.inputs)}"
            )
        if self.failed:
            raise InvalidError(f"request {self.id} has failed, and has no inputs; look at task.failed first")
        return self._duty.inputs[name]

    def tensors(self, name: str) -> list[Any]:
        """Returns the list of tensors that fills an input, or a chunk's items."""
        return list(self._inputs[self._index(name)])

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
        self._stops.append(self._duty.loops[-1] if loop is None else checks.text("a loop", loop)[:255])

    def fail(self, reason: object) -> None:
        """Fails this request alone. The reason reaches its client."""
        if self._outcome != frames.TASK_FAILED and not self.failed:
            self._outcome = frames.TASK_FAILED
            self._reason = checks.reason(str(reason))

    def not_yet(self) -> None:
        """Puts the request off. It is offered again when another is gone, or after 5 ms."""
        if self._outcome == frames.TASK_DONE:
            self._outcome = frames.TASK_NOT_YET

    def _give(self, outputs: object) -> None:
        """Takes what the node's function returned for this task."""
        names = self._duty.outputs
        self._outputs = [None] * len(names)
        if outputs is None or self._outcome != frames.TASK_DONE:
            return
        if not isinstance(outputs, Mapping):
            self.fail(f"it returned a {type(outputs).__name__} for the request, not a dict of outputs")
            return
        for name, value in outputs.items():
            if name not in names:
                self.fail(f"it has no output {name!r}, only {list(names)}")
            elif value is not None:
                self._outputs[names[name]] = list(value) if isinstance(value, (list, tuple)) else [value]
