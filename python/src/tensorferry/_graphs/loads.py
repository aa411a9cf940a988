"""What a runner has loaded for the layers that it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .result import Duty, Layers

Load = Callable[[Layers], Any]
Key = tuple[str, Layers]  # a node, and its layers


class Loads:
    """A value is kept while its layers are the node's latest, or a request that has used it lives."""

    def __init__(self, functions: Mapping[str, Load]) -> None:
        self._functions = functions
        self._values: dict[Key, Any] = {}
        self._requests: dict[Key, set[str]] = {}
        self._latest: set[Key] = set()

    def attach(self, duties: Iterable[Duty]) -> None:
        """Loads for the runner's first duties, of which those of the latest instance come last."""
        latest = {(duty.node, duty.walk): duty for duty in duties}.values()
        self._latest = {(duty.node, duty.layers) for duty in latest}
        for duty in latest:
            self.get(duty, ())

    def replace(self, duty: Duty) -> None:
        """Notes a duty in a graph that has replaced another."""
        self._latest = {key for key in self._latest if key[0] != duty.node} | {(duty.node, duty.layers)}
        self.forget(())

    def get(self, duty: Duty, requests: Iterable[str]) -> Any:
        """Returns the value for a duty's layers, and calls the node's function if there is none."""
        if duty.node not in self._functions:
            return None
        key = duty.node, duty.layers
        if key not in self._values:
            self._values[key] = self._functions[duty.node](duty.layers)
            self._requests[key] = set()
        self._requests[key].update(requests)
        return self._values[key]

    def forget(self, requests: Sequence[str]) -> None:
        for key in list(self._values):
            self._requests[key].difference_update(requests)
            if not self._requests[key] and key not in self._latest:
                del self._values[key], self._requests[key]
