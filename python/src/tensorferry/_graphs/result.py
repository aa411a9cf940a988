"""What a node has made of one request in a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._errors import InvalidError
from .._protocol import checks, frames
from . import ownership
from .parcels import Resident


class Layers(NamedTuple):
    """The part of a model that a runner is given: the layers of range(start, stop), of the model's total.
    All three are zero for a node that states no layers."""

    start: int = 0
    stop: int = 0
    total: int = 0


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
    layers: Layers

    @classmethod
    def read(cls, duty: Mapping[str, Any]) -> Duty:
        inputs, outputs = (
            {name: i for i, name in enumerate(duty[key] or ())} for key in ("inputs", "outputs")
        )
        axes = [axis - 1 for axis in duty["axes"] or ()]
        loops, streams = duty["loops"] or [], duty["streams"] or []
        group = duty["rank"], duty["ranks"], duty["speculates"]
        layers = Layers(*(duty.get("layers", {}).get(key, 0) for key in Layers._fields))
        return cls(duty["node"], duty["walk"], loops, inputs, streams, outputs, axes, *group, layers)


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
        self.attached: dict[str, bytes] = {}
        self._tokens = [0] * len(duty.outputs)
        self._reason = ""

    def fail(self, reason: str) -> None:
        if self.outcome != frames.TASK_FAILED:
            self.outcome, self._reason = frames.TASK_FAILED, checks.reason(reason)

    def attach(self, name: str, value: bytes) -> None:
        self.attached[name] = value
        size = sum(len(key.encode()) + len(one) for key, one in self.attached.items())
        if size > frames.MAX_RESOURCE_BYTES or len(self.attached) > frames.MAX_RESOURCES:
            limits = f"{frames.MAX_RESOURCES} and {frames.MAX_RESOURCE_BYTES}"
            self.fail(f"it attached {len(self.attached)} names and {size} bytes, and the limits are {limits}")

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
                self._tokens[output] = sum(map(_tokens_in, tensors))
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
        return (
            frames.TASK_DONE,
            "",
            self.stops,
            counts,
            self._staged(),
            self._tokens,
            list(self.attached.items()),
        )


@functools.lru_cache(maxsize=256)
def _is_for_token_ids(dtype: object) -> bool:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.") in ("int32", "int64")


def _tokens_in(tensor: Any) -> int:
    """Counts the elements of a tensor whose type is one for token ids. A Python int is such a tensor."""
    try:
        if not _is_for_token_ids(tensor.dtype):
            return 0
        # The shape of a nested tensor of PyTorch does not give its size.
        return max(int(tensor.numel() if hasattr(tensor, "numel") else math.prod(tensor.shape)), 0)
    except Exception:  # noqa: BLE001 - what stays in a runner may be any object
        return int(type(tensor) is int)


def axis_first(tensor: Any, axis: int) -> Any:
    if axis <= 0:
        return tensor
    if getattr(tensor, "ndim", 0) <= axis:
        raise InvalidError(f"it is sharded along axis {axis}, and has no such axis")
    return np.moveaxis(tensor, axis, 0) if isinstance(tensor, np.ndarray) else tensor.movedim(axis, 0)
