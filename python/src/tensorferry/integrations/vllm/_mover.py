"""A rank's side: it copies blocks to and from the cache, on one thread for loads and one for saves.

No block is kept from the scheduler for a save's sake. Instead, a step that is about to overwrite
a block first waits for the save that reads it, which is rare, since vLLM reuses the oldest first.
"""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

from ..._cache import Cache, Entries
from ._link import CALL_TIMEOUT, Link, logger
from ._messages import Fingerprint, Plan, Save, rank_keys
from ._model import WeightWatch, fingerprint, models_of
from ._pages import Pages
from ._support import unsupported

# The seconds for which a step waits for saves before it abandons them.
_SAVE_WAIT = 2.0
# The seconds for which a step with nothing to compute waits for loads, instead of spinning.
_IDLE_WAIT = 0.01
_BLOCKS_IN_A_PUT = 4096


@dataclass
class _Saving:
    blocks: set[int]
    done: Future[None]
    abandoned: threading.Event


@dataclass
class _Loading:
    requests: set[str]
    loaded: Future[set[str] | None]


@dataclass
class _Lane:
    """A link, and on a GPU the stream on which it copies."""

    link: Link
    stream: Any = None

    @classmethod
    def open(cls, cache: str, purpose: str, device: torch.device) -> _Lane:
        if device.type == "cpu":
            return cls(Link(cache, purpose))
        return cls(Link(cache, purpose, str(device)), torch.cuda.Stream(device))

    def mark(self) -> Any:
        """Returns an event that follows the work which the calling thread has queued on the GPU."""
        if self.stream is None:
            return None
        return torch.cuda.current_stream(self.stream.device).record_event()

    def interrupt(self) -> None:
        """Makes the running job fail, and waits for the copies that it has already queued."""
        self.link.interrupt()
        if self.stream is not None:
            self.stream.synchronize()

    @contextlib.contextmanager
    def after(self, event: Any) -> Iterator[None]:
        """Orders the body's copies after an event, and waits for them to end."""
        if self.stream is None:
            yield
            return
        event.synchronize()
        with torch.cuda.stream(self.stream):
            try:
                yield
            finally:
                self.stream.synchronize()


class Mover:
    def __init__(self, cache: str, config: Any, kv_cache_config: Any) -> None:
        self._cache = cache
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._rank = (get_pp_group().rank_in_group, get_tp_group().rank_in_group)
        self._lanes: list[_Lane] = []
        self._saving: list[_Saving] = []
        self._loading: list[_Loading] = []
        self._idle = False
        self.weights_changed = False

    def register(self, layers: dict[str, torch.Tensor]) -> None:
        self._pages = Pages(layers, self._kv_cache_config)
        if self._lanes:
            return
        device = self._pages.device
        if device.type not in ("cpu", "cuda") or torch.version.hip:
            raise unsupported("devices other than CPUs and NVIDIA's GPUs")
        self._loads = _Lane.open(self._cache, "loads", device)
        self._saves = _Lane.open(self._cache, "saves", device)
        self._lanes = [self._loads, self._saves]
        models = models_of(self._config)
        self.fingerprint = Fingerprint(fingerprint(models, self._config, self._kv_cache_config))
        self._watches = [WeightWatch(model) for model in models]

    def close(self) -> None:
        self.finish_saves()
        for lane in self._lanes:
            lane.link.close()

    def start_loads(self, plan: Plan) -> None:
        self._idle = plan.idle
        if plan.loads:
            loaded = self._loads.link.submit(partial(self._load, plan.loads, self._loads.mark()))
            self._loading.append(_Loading(set(plan.loads), loaded))

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """Returns the requests whose loads have ended since the last call, and those of them that failed."""
        if self._idle:
            wait([loading.loaded for loading in self._loading[:1]], _IDLE_WAIT)
        ended: set[str] = set()
        failed: set[str] = set()
        while self._loading and self._loading[0].loaded.done():
            loading = self._loading.pop(0)
            ended |= loading.requests
            failed |= loading.requests - (loading.loaded.result() or set())
        return ended, failed

    def start_saves(self, plan: Plan) -> None:
        if not plan.saves:
            return
        abandoned = threading.Event()
        done = self._saves.link.submit(partial(self._save, plan.saves, self._saves.mark(), abandoned))
        blocks = {block for save in plan.saves for block in save.blocks.values()}
        self._saving.append(_Saving(blocks, done, abandoned))
        # vLLM's CPU runner zeroes new blocks before it tells the connector about them.
        if self._pages.device.type == "cpu" and self._kv_cache_config.needs_kv_cache_zeroing:
            self.finish_saves()

    def finish_saves(self, blocks: set[int] | None = None) -> None:
        """Returns once no save can store what is written from now on to these blocks, or to any."""
        self._saving = [saving for saving in self._saving if not saving.done.done()]
        readers = [saving.done for saving in self._saving if blocks is None or saving.blocks & blocks]
        if not readers or not wait(readers, _SAVE_WAIT).not_done:
            return
        logger.warning("tensorferry's worker is too slow, so %d saves are abandoned", len(self._saving))
        for saving in self._saving:
            saving.abandoned.set()
            saving.done.cancel()
        self._saves.interrupt()
        self._saving = []

    def _load(self, loads: dict[str, dict[bytes, int]], event: Any, cache: Cache) -> set[str]:
        loaded: set[str] = set()
        found = []
        targets = []
        with contextlib.ExitStack() as held, self._loads.after(event):
            if self._check_weights():
                return loaded
            for request, blocks in loads.items():
                entries = held.enter_context(cache.get(rank_keys(blocks, self._rank), timeout=CALL_TIMEOUT))
                if len(entries) == len(blocks):
                    loaded.add(request)
                    found += list(entries)
                    targets += [self._pages[block] for block in blocks.values()]
            Entries(found).copy_into(targets, stream=self._loads.stream)
        return loaded

    def _save(self, saves: list[Save], event: Any, abandoned: threading.Event, cache: Cache) -> None:
        # A job that was still connecting when it was abandoned has not been interrupted.
        if abandoned.is_set():
            return
        lacking: dict[bytes, int] = {}
        for save in saves:
            blocks = dict(zip(rank_keys(save.blocks, self._rank), save.blocks.values(), strict=True))
            lacking |= {key: blocks[key] for key in cache.missing(blocks, timeout=CALL_TIMEOUT)}
        with self._saves.after(event):
            if self._check_weights():
                return
            entries = ((key, self._pages[block]) for key, block in lacking.items())
            while batch := dict(islice(entries, _BLOCKS_IN_A_PUT)):
                cache.put(batch, timeout=CALL_TIMEOUT, stream=self._saves.stream)
        for save in saves:
            if save.prefix:
                # The question counts as a use, and unlike match it asks no other host.
                cache.missing(rank_keys(save.prefix, self._rank), timeout=CALL_TIMEOUT)

    def _check_weights(self) -> bool:
        """Reports whether the weights have ever changed. vLLM may keep old blocks, so none is trusted again."""
        if not self.weights_changed and any(watch.changed() for watch in self._watches):
            self.weights_changed = True
            logger.warning("The weights have changed, so this engine no longer uses tensorferry's cache")
        return self.weights_changed
