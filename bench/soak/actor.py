"""A Python client of the soak. It keeps the same journal as the Go clients, and seals tensors as they do."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import random
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorferry

Tensors = Mapping[str, NDArray[Any]]

WORKERS = "abcd"
SENDERS = 6  # threads
INTERVAL = 0.05  # between a thread's operations
MIN_TENSOR = 16
SMALL_TENSOR = 128 << 10
HOLD_BUDGET = 256 << 10
AWAY = (tensorferry.WorkerLostError, tensorferry.UnreachableError, tensorferry.UnavailableError)
CODES: dict[type[BaseException], str] = {
    tensorferry.WorkerLostError: "lost",
    tensorferry.UnreachableError: "unreachable",
    tensorferry.UnavailableError: "unavailable",
    tensorferry.NotFoundError: "not_found",
    tensorferry.FullError: "full",
    tensorferry.RejectedError: "rejected",
    tensorferry.CancelledError: "cancelled",
    tensorferry.ExpiredError: "expired",
}
NOISE = np.frombuffer(random.Random(0).randbytes(4 * SMALL_TENSOR), np.uint8)


def checksum(name: str, position: int, count: int, tensor: NDArray[Any]) -> bytes:
    place = zlib.crc32(f"{name} {position} {count} U8 [{len(tensor)}]\n".encode())
    return zlib.crc32(tensor[:-4].data, place).to_bytes(4, "little")


def sealed(name: str, count: int, most: int) -> dict[str, NDArray[Any]]:
    """Makes the tensors of a pass, with each power of two about as likely a size."""
    tensors = {}
    for i in range(count):
        size = max(MIN_TENSOR, random.randrange(most >> random.randrange(12)))
        start = random.randrange(len(NOISE) - size)
        tensor = NOISE[start : start + size].copy()
        tensor[-4:] = np.frombuffer(checksum(name, i, count, tensor), np.uint8)
        tensors[str(i)] = tensor
    return tensors


def failure(error: BaseException | None) -> dict[str, str]:
    if error is None:
        return {}
    return {"Code": CODES.get(type(error), "internal"), "Detail": str(error)[:300]}


class Actor:
    """One process: a producer and consumer, or a supervised runner."""

    def __init__(self, role: str, folder: Path, worker: str, number: int) -> None:
        self.who = {"Role": role, "Worker": worker, "Number": number}
        self.name = f"{role}-{worker}{number}"
        self.worker = worker
        self.journal = os.open(folder / "journal", os.O_WRONLY)
        self.hashes = [hashlib.sha256(f.read_bytes()).hexdigest() for f in sorted(folder.glob("weights*"))]
        self.serial = itertools.count(1)
        self.state = threading.Condition()
        self.working = False
        self.busy = 0  # what a rest waits for
        self.holding = 0
        self.client = self.connect()

    def connect(self) -> tensorferry.Client:
        while True:
            with contextlib.suppress(*AWAY, tensorferry.Timeout):  # the worker or this process may be stopped
                return tensorferry.connect(self.worker, name=self.name)

    def record(self, event: str, **fields: object) -> None:
        os.write(self.journal, json.dumps({"Event": event, "Who": self.who, **fields}).encode() + b"\n")

    def new_id(self) -> str:
        return f"{self.name}.{next(self.serial)}"

    def check(self, when: str, name: str, tensors: Tensors) -> None:
        for i, tensor in enumerate(tensors.values()):
            if tensor[-4:].tobytes() != checksum(name, i, len(tensors), tensor):
                self.record("corrupted", Detail=f"{when}: tensor {i} of {name} fails its checksum")

    def begin(self) -> bool:
        """Counts a piece of work, unless the actor rests."""
        with self.state:
            self.busy += self.working
            return self.working

    def end(self) -> None:
        with self.state:
            self.busy -= 1
            self.state.notify_all()

    def follow_orders(self) -> None:
        for order in sys.stdin:
            with self.state:
                self.working = order != "rest\n"
                self.state.notify_all()
                if not self.working:
                    self.state.wait_for(lambda: self.busy == 0)
                    self.record("rested")

    def read(self, name: str, received: tensorferry.Pass, of: str = "") -> None:
        """Verifies a pass. Now and then it keeps the views, which outlive the pass."""
        views = dict(received.items())
        self.check("on receipt", name, views)
        size = sum(view.nbytes for view in views.values())
        with self.state:
            if random.random() < 0.1 and self.holding + size <= HOLD_BUDGET and self.begin():
                self.holding += size
                threading.Thread(target=self.hold, args=(name, views, size, of), daemon=True).start()

    def hold(self, name: str, views: dict[str, NDArray[Any]], size: int, of: str) -> None:
        view_id = self.new_id()
        self.record("held", ID=view_id)
        with self.state:
            self.state.wait_for(lambda: not self.working, random.uniform(0, 8))
            self.holding -= size
        self.check("before release", name, views)
        views.clear()
        self.record("rechecked", ID=view_id, To=of)
        self.end()

    def consume(self) -> None:
        while True:
            try:
                self.take(self.client.recv("inbox"))
            except AWAY:
                time.sleep(0.01)

    def take(self, received: tensorferry.Pass) -> None:
        with received:
            name = received.metadata["id"]
            route = {"ID": name, "To": self.worker}
            self.record("received", Redelivered=received.redelivered, **route)
            self.read(name, received)
            choice = random.random()
            if choice < 0.02:
                self.record("requeued", **route)
                received.requeue()
            elif choice < 0.04:
                self.record("failed", **route)
                received.fail("the consumer felt like it")
            else:
                self.record("finished", **route)

    def produce(self) -> None:
        mix = [self.send, self.send, self.send, self.job, self.job, self.use_cache, self.use_weights]
        while True:
            time.sleep(INTERVAL)
            if self.begin():
                random.choice(mix)()
                self.end()

    def send(self) -> None:
        name = self.new_id()
        workers = random.sample(WORKERS, random.randint(1, 2))
        tensors = sealed(name, random.randint(1, 4), 2 * SMALL_TENSOR)
        for worker in workers:
            self.record("sent", ID=name, To=worker, Bytes=sum(t.nbytes for t in tensors.values()))
        addresses = [f"{worker}/inbox" for worker in workers]
        try:
            transfer = self.client.send(addresses, tensors, metadata={"id": name}, block=False)
        except tensorferry.Error as error:
            self.answer("accepted", name, workers, error)
            return
        if transfer.staged.exception() is None:
            for tensor in tensors.values():
                tensor[:] = 0  # as a model's next step would
        self.answer("accepted", name, workers, transfer.accepted.exception())
        self.answer("done", name, workers, transfer.done.exception())

    def answer(self, event: str, name: str, workers: list[str], error: BaseException | None) -> None:
        outcomes = error.outcomes if isinstance(error, tensorferry.Error) else ()
        for i, worker in enumerate(workers):
            cause = outcomes[i].error if outcomes else error
            certain = bool(outcomes) and outcomes[i].result == "failed"
            self.record(event, ID=name, To=worker, Certain=certain, **failure(cause))

    def job(self) -> None:
        name = self.new_id()
        route = {"ID": name, "To": "jobs"}
        tensors = sealed(f"{name}+0", 1, SMALL_TENSOR)
        channel = random.choice(["work", "supervised"])
        labels = random.choice([[], [f"site={random.choice(WORKERS)}"]])
        weights = random.sample(self.hashes, random.choice([0, 0, 1, 2]))
        self.record("sent", Bytes=tensors["0"].nbytes, Weights=bool(weights), **route)
        try:
            job = self.client.submit_job(
                tensors, channel=channel, labels=labels, weights=weights, metadata={"id": name}, patience=30
            )
        except tensorferry.Error as error:
            self.record("accepted", **route, **failure(error))
            return
        self.record("accepted", Job=job.id, **route)
        try:
            result = job.result()
        except tensorferry.Error as error:
            self.record("done", **route, **failure(error))
            return
        if result is None:
            self.record("done", Code="incomplete", Detail="it completed without its result", **route)
            return
        with result:
            self.read(f"{name}+1", result)
            self.record("done", Attempt=int(result.metadata["attempt"]), **route)

    def use_cache(self) -> None:
        cache = self.client.cache(random.choice(["left", "right"]))
        prefix = random.randrange(8)
        keys = [f"{prefix}.{i}" for i in range(random.randint(1, 8))]
        names = [f"entry {cache.name}/{key}" for key in keys]
        try:
            with cache.get(keys) as entries:
                self.record("got", Count=len(entries))
                for name, entry in zip(names, entries, strict=False):
                    self.read(name, entry, "cache")
            fresh = {key: sealed(name, 2, 32 << 10) for key, name in zip(keys, names, strict=True)}
            self.record("stored", Count=cache.put(fresh))
        except AWAY:
            pass
        except tensorferry.Error as error:
            self.record("got", **failure(error))

    def use_weights(self) -> None:
        self.read_weights(random.randrange(len(self.hashes)))

    def read_weights(self, number: int) -> None:
        try:
            with self.client.weights(self.hashes[number]) as weights:
                self.read(f"weights {number}", weights)
            self.record("loaded", ID=str(number))
        except AWAY:
            pass
        except tensorferry.Error as error:
            self.record("loaded", ID=str(number), **failure(error))

    def run_job(self, job: tensorferry.Assignment) -> Tensors:
        if next(self.serial) == 1:
            self.record("serving")
        name = job.input.metadata["id"]
        self.record("ran", ID=name, To="jobs", Attempt=job.attempt)
        for digest in job.weights:
            self.read_weights(self.hashes.index(digest))
        views = dict(job.input.items())
        self.check("on receipt", f"{name}+0", views)
        if random.random() < 0.05:
            time.sleep(random.uniform(0, 0.2))
            self.check("before release", f"{name}+0", views)
        job.result_metadata = {"attempt": str(job.attempt)}
        return sealed(f"{name}+1", 2, SMALL_TENSOR)

    def serve_jobs(self) -> None:
        while True:
            with contextlib.suppress(*AWAY):
                self.client.serve_jobs(self.run_job)
                return
            time.sleep(0.01)


def crash(args: threading.ExceptHookArgs) -> None:
    traceback.print_exception(args.exc_value)
    os._exit(1)


def main(role: str, folder: str, worker: str, number: str, seed: str) -> None:
    random.seed(f"{seed} {number}")
    threading.excepthook = crash
    if role == "supervised-runner":
        Actor(role, Path(folder), worker, os.getpid()).serve_jobs()
        return
    actor = Actor(role, Path(folder), worker, int(number))
    work: list[Callable[[], None]] = [actor.consume, *[actor.produce] * SENDERS]
    for target in work:
        threading.Thread(target=target, daemon=True).start()
    actor.follow_orders()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
