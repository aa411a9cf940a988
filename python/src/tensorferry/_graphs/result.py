"""What a node has made of one request in a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._errors import InvalidError
from .._protocol import checks, frames
from . import ownership
from .parcels import Resident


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


class Result:
    """The runner's side of a Task. It has no inputs, so that those go when the node lets go of them."""

    def __init__(self, duty: Duty, order: frames.Frame) -> None:
        self.duty = duty
        self.request, self.run = order[:2]
        self._stage, self._stage_on_stop, self._keep = order[6:9]
        self.outcome = frames.TASK_SKIPPED if order[5] else frames.TASK_DONE
        self.stops: list[str] = []
        self.outputs: list[list[Any] | None] = [None] * len(duty.outputs)
        self.taken: list[Resident] = []  # inputs that the node got for its own
        self._reason = ""

    def fail(self, reason: str) -> None:
        if self.outcome != frames.TASK_FAILED:
            self.outcome, self._reason = frames.TASK_FAILED, checks.reason(reason)

    def give(self, outputs: object) -> None:
        """Takes what the node's function returned for the request."""
        if outputs is None or self.outcome != frames.TASK_DONE:
            return
        if not isinstance(outputs, (dict, Mapping)):
            self.fail(f"it returned a {type(outputs).__name__} for the request, not a dict of outputs")
            return
        for name, value in outputs.items():
            output = self.duty.outputs.get(name)
            if output is None:
                self.fail(f"it has no output {name!r}, only {list(self.duty.outputs)}")
            elif value is not None:
                tensors = value if isinstance(value, (list, tuple)) else [value]
                try:
                    kept = self._keep >> output & 1
                    self.outputs[output] = list(map(ownership.alias, tensors) if kept else tensors)
                except InvalidError as error:
                    self.fail(f"output {name!r}: {error}")

    def kept(self) -> Iterator[tuple[Resident, list[Any]]]:
        """Yields each tensor that stays in the runner, as its key and the list that it is in."""
        for output, tensors in enumerate(self.outputs):
            if tensors and self._keep >> output & 1:
                for position in range(len(tensors)):
                    yield (self.run, output, position), tensors

    def _staged(self) -> int:
        """Returns a bit for each output that leaves the process."""
        if self.outcome != frames.TASK_DONE:
            return 0
        return int(self._stage | (self._stage_on_stop if self.stops else 0))

    def leaving(self, only: int = -1) -> list[Any]:
        staged = self._staged() & only
        return [
            axis_first(tensor, self.duty.axes[output])
            for output, tensors in enumerate(self.outputs)
            if tensors and staged >> output & 1
            for tensor in tensors
        ]

    def check(self) -> None:
        """Fails the request if an output cannot leave."""
        for name, output in self.duty.outputs.items():
            try:
                for tensor in self.leaving(1 << output):
                    _native.check_tensor(tensor)
            except InvalidError as error:
                self.fail(f"output {name!r}: {error}")

    def fields(self) -> tuple[object, ...]:
        """Returns its part of a Complete frame."""
        if self.outcome != frames.TASK_DONE:
            return self.outcome, self._reason
        counts = [0 if tensors is None else len(tensors) + 1 for tensors in self.outputs]
        return frames.TASK_DONE, "", self.stops, counts, self._staged()


def axis_first(tensor: Any, axis: int) -> Any:
    if axis <= 0:
        return tensor
    if getattr(tensor, "ndim", 0) <= axis:
        raise InvalidError(f"it is sharded along axis {axis}, and has no such axis")
    return np.moveaxis(tensor, axis, 0) if isinstance(tensor, np.ndarray) else tensor.movedim(axis, 0)
