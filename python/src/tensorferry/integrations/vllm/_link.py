"""A thread that uses the cache, so that the engine's own threads never wait for a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vllm.logger import init_logger

from ..._cache import Cache
from ..._client import Client
from ..._connect import connect

logger = init_logger("vllm.tensorferry")

#: The seconds that a worker has to answer a call.
CALL_TIMEOUT = 10.0
_LONGEST_PAUSE = 30.0

_Result = TypeVar("_Result")


class Link:
    """Runs jobs in order, on its own connection. A job that fails has the result None."""

    def __init__(self, cache: str, purpose: str, gpu: str | None = None) -> None:
        self._cache = cache
        self._purpose = purpose
        self._gpu = gpu
        self._thread = ThreadPoolExecutor(1, f"tensorferry-{purpose}")
        self._client: Client | None = None
        self._failing = False
        self._paused_until = 0.0
        # Starting a worker takes a moment, which the first request should not have to wait for.
        self.submit(lambda cache: None)

    def submit(self, job: Callable[[Cache], _Result]) -> Future[_Result | None]:
        return self._thread.submit(self._run, job)

    def interrupt(self) -> None:
        """Makes the running job fail. Nothing that it has yet to send can reach the cache."""
        client = self._client
        self._client = None
        if client is not None:
            client.close()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.interrupt()

    def _run(self, job: Callable[[Cache], _Result]) -> _Result | None:
        start = time.monotonic()
        if start < self._paused_until:
            return None
        try:
            result = job(self._connected().cache(self._cache))
        except Exception as error:  # noqa: BLE001 - no failure of the cache may stop the engine
            if not self._failing:
                logger.warning("tensorferry's %s fail, so vLLM computes instead: %r", self._purpose, error)
            self._failing = True
            # A worker that is slow to fail gets only a tenth of the time.
            now = time.monotonic()
            self._paused_until = now + min(9 * (now - start), _LONGEST_PAUSE)
            return None
        if self._failing:
            logger.info("tensorferry's %s work again", self._purpose)
        self._failing = False
        return result

    def _connected(self) -> Client:
        client = self._client
        if client is None:
            client = connect(device=self._gpu, start=bool(self._gpu), wait=0, name=f"vllm {self._purpose}")
            self._client = client
        return client
