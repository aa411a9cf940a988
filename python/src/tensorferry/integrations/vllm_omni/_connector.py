"""A connector between the stages of vLLM-Omni."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector

from ..._client import Client
from ..._errors import InvalidError, NotFoundError
from ..._io import rundir
from .._lazy_client import TIMEOUT, LazyClient
from . import _payloads

#: This is how long vLLM-Omni lets a stage wait for its input by default.
_DEFAULT_TTL = 600.0
#: With more keys than this on record, each put checks whether some of the oldest have been read.
_KEYS_BEFORE_REAPING = 256
_KEYS_PER_REAPING = 4

_log = logging.getLogger("tensorferry")


# vLLM-Omni removes the chunks of an aborted request only from connectors of this base class.
# Every method of it that touches /dev/shm is replaced.
class TensorferryConnector(SharedMemoryConnector):  # type: ignore[misc]
    """Publishes each payload under a key, until it is read or cleaned up, or its ttl ends."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._ttl = _check_ttl(config.get("ttl", _DEFAULT_TTL))
        self._sources = _check_sources(config.get("sources", {}))
        self._client = LazyClient("vLLM-Omni connector", worker=config.get("worker"))
        self._lock = threading.Lock()
        self._counts = {"puts": 0, "gets": 0, "bytes_transferred": 0}
        # The addresses that may still be published, for each key of put, oldest first.
        self._published: collections.OrderedDict[str, set[str]] = collections.OrderedDict()

    def put(self, from_stage: str, to_stage: str, put_key: str, data: Any) -> tuple[bool, int, None]:
        try:
            parts = _payloads.encode(data)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            _log.error("the payload %r cannot be encoded: %s", put_key, str(error))
            return False, 0, None
        address = _key_of(from_stage, to_stage, put_key)

        def publish(client: Client) -> bool:
            client.publish_object(address, parts, ttl=self._ttl, timeout=TIMEOUT)
            return True

        self.reap_consumed()
        published = self._client.attempt("put a payload", publish, False)
        size = _payloads.size_of(parts) if published else 0
        with self._lock:
            # A put that has failed may have arrived all the same.
            self._published.setdefault(put_key, set()).add(address)
            self._counts["puts"] += published
            self._counts["bytes_transferred"] += size
        return published, size, None

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        """Takes a payload, so that a second get misses. It does not wait for the payload to be put."""
        return self.get_with_deadline(from_stage, to_stage, get_key, deadline=math.inf)

    def get_with_deadline(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: dict[str, Any] | None = None,
        *,
        deadline: float,
    ) -> tuple[Any, int] | None:
        timeout = min(TIMEOUT, deadline - time.monotonic())
        if timeout <= 0:
            return None
        address = _key_of(from_stage, to_stage, get_key)
        if str(from_stage) in self._sources:
            address = f"{self._sources[str(from_stage)]}/{address}"
        parts = self._client.attempt("get a payload", lambda client: _read(client, address, timeout), None)
        if parts is None:
            return None
        self._remove(address)
        with self._lock:
            self._counts["gets"] += 1
        return _payloads.decode(parts), _payloads.size_of(parts)

    def cleanup(self, request_id: str) -> None:
        """Removes what this connector has put under exactly this key."""
        with self._lock:
            addresses = self._published.pop(request_id, set())
        for address in addresses:
            self._remove(address)

    def reap_consumed(self) -> None:
        """Forgets a few of the keys that another process has taken, so that the record stays small."""
        for _ in range(_KEYS_PER_REAPING):
            with self._lock:
                if len(self._published) <= _KEYS_BEFORE_REAPING:
                    return
                key, addresses = next(iter(self._published.items()))
                self._published.move_to_end(key)
                if not any(map(self._exists, addresses)):
                    del self._published[key]

    def health(self) -> dict[str, Any]:
        answers = self._client.attempt("reach its worker", _ping, False)
        with self._lock:
            return {"status": "healthy" if answers else "unhealthy", **self._counts}

    def close(self) -> None:
        """Removes the payloads that this connector has put and nobody has taken."""
        with self._lock:
            keys = list(self._published)
        for key in keys:
            self.cleanup(key)
        self._client.close()

    def __del__(self) -> None:
        """Does not close, because the collector may run on a thread that must not wait for the worker."""

    def _remove(self, address: str) -> None:
        self._client.attempt("remove a payload", lambda client: _drop(client, address), None)

    def _exists(self, address: str) -> bool:
        return self._client.attempt("look for a payload", lambda client: _is_there(client, address), False)


def _key_of(from_stage: str, to_stage: str, key: str) -> str:
    # A request's id is the user's text, of any length.
    return (
        "vllm-omni-" + hashlib.sha256(json.dumps([str(from_stage), str(to_stage), key]).encode()).hexdigest()
    )


def _check_sources(sources: object) -> dict[str, str]:
    if not isinstance(sources, Mapping):
        raise InvalidError(f"sources must map stages to the names of their workers, but is {sources!r}")
    return {str(stage): rundir.check_name(worker) for stage, worker in sources.items()}


def _check_ttl(ttl: object) -> float:
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl < math.inf:
        raise InvalidError(f"ttl must be a positive number of seconds, not {ttl!r}")
    return ttl


def _read(client: Client, address: str, timeout: float) -> list[Any] | None:
    try:
        with client.fetch(address, timeout=timeout) as received:
            return list(received.to_object())
    except NotFoundError:
        return None


def _is_there(client: Client, address: str) -> bool:
    try:
        client.fetch(address, ["pickle"], timeout=TIMEOUT).close()
    except NotFoundError:
        return False
    return True


def _ping(client: Client) -> bool:
    _is_there(client, "vllm-omni-health")
    return True


def _drop(client: Client, address: str) -> None:
    with contextlib.suppress(NotFoundError):
        client.drop(address, timeout=TIMEOUT)
