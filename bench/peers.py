"""Measures tensorferry beside the other ways to move tensors between Python processes.

This process produces, and each contender has a consumer process of its own. One
pass is in flight: the consumer gets every tensor as an array of its dtype and
shape, reads from each page, and acknowledges. Bytes are verified outside the timing.

The peers are given NumPy arrays, or torch tensors if those are cheaper for them.
tensorferry is measured with both.

Every pass carries its names, dtypes and shapes. They repeat, as a model's do, so
every contender that can may remember what it worked out from them.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import gc
import importlib.metadata
import itertools
import json
import mmap
import multiprocessing
import os
import pickle
import platform
import signal
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import tensorferry
import tensorferry.testing

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
#: Sends the pass of that number, and waits for its acknowledgement.
Send = Callable[[int], object]
#: Receives a pass, hands it to a function, and acknowledges it.
Receive = Callable[[Callable[[Tensors], object]], object]

#: The tensors of a pass, and the bytes of each.
WORKLOADS = {"decode": (256, 8 << 10), "kv": (32, 1 << 20), "large": (1, 64 << 20), "token": (1, 8)}
#: The least rate, as a multiple of the fastest peer whose name has these words, or that keeps.
TARGETS = [
    ("decode", "reused buffer", 0.9),
    ("decode", "keeps", 3.0),
    ("kv", "reused buffer", 0.95),
    ("large", "reused buffer", 0.95),
    ("token", "pyzmq", 1.3),
]
ROTATION = 256 << 20  # of the sources, so that no cache holds them
MAX_PASSES = 256  # in that rotation; only the smallest would have more
CORES = len(os.sched_getaffinity(0))
THREADS = min(CORES, 8)
WAIT_LIMIT = 60  # seconds after which the other side is taken for dead
OURS = "tensorferry"


class Link(NamedTuple):
    """What one side of a contender is given."""

    pipe: Connection
    directory: str
    size: int  # of a pass
    cleanup: contextlib.ExitStack


def describe(tensors: Tensors) -> bytes:
    """Returns the header that goes with a pass whose tensors lie back to back."""
    arrays = tensors.values()
    return _header(tuple(tensors), tuple([a.dtype for a in arrays]), tuple([a.shape for a in arrays]))


@functools.lru_cache
def _header(names: tuple[str, ...], dtypes: tuple[Any, ...], shapes: tuple[Any, ...]) -> bytes:
    sizes = (dtype.itemsize * int(np.prod(shape)) for dtype, shape in zip(dtypes, shapes, strict=True))
    return pickle.dumps(
        list(zip(names, shapes, dtypes, itertools.accumulate(sizes, initial=0), strict=False))
    )


layout = functools.lru_cache(pickle.loads)


def views(header: bytes, buffer: Any) -> Tensors:
    return {name: np.ndarray(shape, dtype, buffer, offset) for name, shape, dtype, offset in layout(header)}


def ferry_producer(link: Link, passes: list[Any]) -> Send:
    client = link.cleanup.enter_context(tensorferry.connect("peers"))
    channel = os.path.basename(link.directory)
    return lambda i: client.send(f"peers/{channel}", passes[i]).done.result(WAIT_LIMIT)


def ferry_torch_producer(link: Link, passes: list[Tensors]) -> Send:
    import torch

    # Each has a storage of its own, as a model's outputs do.
    return ferry_producer(link, [{name: torch.from_numpy(a) for name, a in one.items()} for one in passes])


def ferry_consumer(link: Link) -> Receive:
    client = link.cleanup.enter_context(tensorferry.connect("peers"))
    channel = os.path.basename(link.directory)

    def receive(use: Callable[[Tensors], object]) -> None:
        with client.recv(channel) as p:
            use(dict(p.items()))

    return receive


def torch_fresh_producer(link: Link, passes: list[Tensors]) -> Send:
    import torch.multiprocessing

    # The default strategy makes a connection per tensor, to fetch its file descriptor.
    torch.multiprocessing.set_sharing_strategy("file_system")  # type: ignore[no-untyped-call,unused-ignore]

    def send(i: int) -> None:
        # Pickling moves each new storage to shared memory, which is the only copy.
        tensors = {name: torch.from_numpy(array) for name, array in passes[i].items()}
        link.pipe.send(tensors)
        link.pipe.recv_bytes()

    return send


def torch_fresh_consumer(link: Link) -> Receive:
    def receive(use: Callable[[Tensors], object]) -> None:
        tensors = link.pipe.recv()
        use({name: tensor.numpy() for name, tensor in tensors.items()})
        link.pipe.send_bytes(b"")

    return receive


def torch_reused_producer(link: Link, passes: list[Tensors]) -> Send:
    import torch

    buffer = torch.empty(link.size, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call,unused-ignore]
    link.pipe.send(buffer)
    sources = [[torch.from_numpy(array) for array in tensors.values()] for tensors in passes]

    @functools.lru_cache
    def targets(header: bytes) -> list[torch.Tensor]:
        return [torch.from_numpy(view) for view in views(header, buffer.numpy()).values()]

    def send(i: int) -> None:
        header = describe(passes[i])
        torch._foreach_copy_(targets(header), sources[i])  # one call, on torch's threads
        link.pipe.send_bytes(header)
        link.pipe.recv_bytes()

    return send


def torch_reused_consumer(link: Link) -> Receive:
    return _reused_consumer(link, link.pipe.recv().numpy())


def _reused_consumer(link: Link, buffer: Any) -> Receive:
    tensors = functools.lru_cache(lambda header: views(header, buffer))

    def receive(use: Callable[[Tensors], object]) -> None:
        use(tensors(link.pipe.recv_bytes()))
        link.pipe.send_bytes(b"")

    return receive


def _zmq_socket(link: Link) -> Any:
    import zmq

    socket = link.cleanup.enter_context(link.cleanup.enter_context(zmq.Context()).socket(zmq.PAIR))
    socket.linger, socket.rcvtimeo, socket.sndtimeo = 0, WAIT_LIMIT * 1000, WAIT_LIMIT * 1000
    socket.sndbuf = socket.rcvbuf = 4 << 20
    return socket


def zmq_producer(link: Link, passes: list[Tensors]) -> Send:
    socket = _zmq_socket(link)
    socket.bind(f"ipc://{link.directory}/zmq")

    def send(i: int) -> None:
        frames: list[Any] = list(passes[i].values())
        if link.size < len(frames) * socket.copy_threshold:  # joining them is cheaper than a frame each
            frames = [b"".join(frames)]
        socket.send_multipart([describe(passes[i]), *frames], copy=False)
        socket.recv()

    return send


def zmq_consumer(link: Link) -> Receive:
    # Make malloc reuse the memory of messages, rather than fault in new pages for each.
    for option, value in (-8, 1), (-4, 0), (-1, 1 << 30):  # M_ARENA_MAX, M_MMAP_MAX, M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(option, value)
    socket = _zmq_socket(link)
    socket.connect(f"ipc://{link.directory}/zmq")

    def receive(use: Callable[[Tensors], object]) -> None:
        header, *frames = socket.recv_multipart(copy=False)
        if len(frames) == 1:
            use(views(header.bytes, frames[0].buffer))
        else:
            pairs = zip(layout(header.bytes), frames, strict=True)
            use({name: np.ndarray(shape, dtype, frame.buffer) for (name, shape, dtype, _), frame in pairs})
        socket.send(b"")

    return receive


def shm_fresh_producer(link: Link, passes: list[Tensors]) -> Send:
    def send(i: int) -> None:
        segment = SharedMemory(create=True, size=link.size)
        try:
            # Writing to its file, not its mapping, saves a fault and a clearing per page.
            with open(f"/dev/shm/{segment.name}", "r+b", buffering=0) as file:
                os.writev(file.fileno(), [array.data for array in passes[i].values()])
            link.pipe.send((segment.name, describe(passes[i])))
            link.pipe.recv_bytes()
        finally:
            segment.close()
            segment.unlink()

    return send


def shm_fresh_consumer(link: Link) -> Receive:
    def receive(use: Callable[[Tensors], object]) -> None:
        name, header = link.pipe.recv()
        with contextlib.closing(SharedMemory(name)) as segment:
            use(views(header, segment.buf))
            link.pipe.send_bytes(b"")

    return receive


def shm_reused_producer(link: Link, passes: list[Tensors]) -> Send:
    segment = SharedMemory(create=True, size=link.size)
    link.cleanup.callback(segment.unlink)
    link.pipe.send(segment.name)
    threads = link.cleanup.enter_context(ThreadPoolExecutor(THREADS))
    targets = functools.lru_cache(lambda header: list(views(header, segment.buf).values()))

    def copy(pairs: list[tuple[Array, Array]], part: int) -> None:
        for target, source in pairs:
            rows = slice(len(source) * part // THREADS, len(source) * (part + 1) // THREADS)
            target[rows] = source[rows]

    def send(i: int) -> None:
        header = describe(passes[i])
        pairs = zip(targets(header), passes[i].values(), strict=True)
        if link.size < len(passes[i]) * (128 << 10):  # too small to share among threads
            for target, source in pairs:
                target[...] = source
        else:
            list(threads.map(copy, [list(pairs)] * THREADS, range(THREADS)))
        link.pipe.send_bytes(header)
        link.pipe.recv_bytes()

    return send


def shm_reused_consumer(link: Link) -> Receive:
    segment = link.cleanup.enter_context(contextlib.closing(SharedMemory(link.pipe.recv())))
    return _reused_consumer(link, segment.buf)


class Contender(NamedTuple):
    name: str
    keeps: bool  # whether the consumer may keep a pass while the next ones come
    producer: Callable[[Link, list[Tensors]], Send]
    consumer: Callable[[Link], Receive]


CONTENDERS = [
    Contender(f"{OURS}, from torch", True, ferry_torch_producer, ferry_consumer),
    Contender(f"{OURS}, from NumPy", True, ferry_producer, ferry_consumer),
    Contender("torch.multiprocessing, fresh tensors", True, torch_fresh_producer, torch_fresh_consumer),
    Contender("torch.multiprocessing, reused buffer", False, torch_reused_producer, torch_reused_consumer),
    Contender("pyzmq, copy=False", True, zmq_producer, zmq_consumer),
    Contender("shared_memory, segment per pass", True, shm_fresh_producer, shm_fresh_consumer),
    Contender("shared_memory, reused buffer", False, shm_reused_producer, shm_reused_consumer),
]


def touch(tensors: Tensors) -> None:
    for array in tensors.values():
        array.ravel()[:: mmap.PAGESIZE // array.itemsize].tobytes()


def digest(tensors: Tensors) -> list[object]:
    return [(name, array.dtype.str, array.shape, zlib.crc32(array.data)) for name, array in tensors.items()]


def consume(
    make: Callable[[Link], Receive], orders: Connection, pipe: Connection, directory: str, size: int
) -> None:
    """A consumer process. An order is a number of passes to touch, or 0 for one to digest."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the producer ends it
    with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError, ConnectionError):
        receive = make(Link(pipe, directory, size, cleanup))
        gc.freeze()
        while True:
            count = orders.recv()
            orders.send("ready")
            for _ in range(count):
                receive(touch)
            if not count:
                receive(lambda tensors: orders.send(digest(tensors)))


class Pair:
    """A contender's producer, and the process that consumes."""

    def __init__(self, contender: Contender, passes: list[Tensors], cleanup: contextlib.ExitStack) -> None:
        self.contender, self._passes = contender, passes
        self._numbers = itertools.cycle(range(len(passes)))
        self.rates: list[float] = []
        self.verified = 0
        size = sum(array.nbytes for array in passes[0].values())
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="peers-"))
        (self._orders, orders), (pipe, other) = multiprocessing.Pipe(), multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=consume, args=(contender.consumer, orders, other, directory, size)
        )
        with orders, other:
            self._process.start()
        cleanup.callback(self._stop, pipe)
        self._send = contender.producer(Link(pipe, directory, size, cleanup), passes)

    def _stop(self, pipe: Connection) -> None:
        self._orders.close()
        pipe.close()
        self._process.join(3)
        self._process.kill()
        self._process.join()

    def _order(self, count: int) -> None:
        self._orders.send(count)
        self._orders.recv()

    def rate(self, count: int) -> float:
        """Times that many passes, and returns the passes a second."""
        self._order(count)
        start = time.perf_counter()
        for number in itertools.islice(self._numbers, count):
            self._send(number)
        return count / (time.perf_counter() - start)

    def verify(self) -> None:
        self._order(0)
        self._send(number := next(self._numbers))
        if self._orders.recv() != digest(self._passes[number]):
            raise RuntimeError(f"{self.contender.name} delivered other tensors than were sent")
        self.verified += 1


def rotation(pool: Array, tensors: int, size: int) -> list[Tensors]:
    """Cuts the pool into passes whose tensors are not neighbours."""
    row = min(size, 128)
    slots = pool.view(np.float16).reshape(-1, size // row, row // 2)[: MAX_PASSES * tensors]
    order = np.random.default_rng(0).permutation(len(slots)).reshape(-1, tensors)
    return [{f"request.{i}": slots[slot] for i, slot in enumerate(row)} for row in order]


def measure(workload: str, passes: list[Tensors], rounds: int, seconds: float) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as cleanup:
        pairs = [Pair(contender, passes, cleanup) for contender in CONTENDERS]
        for pair in pairs:
            pair.verify()
        gc.freeze()
        for turn in range(rounds):
            for pair in pairs[turn % len(pairs) :] + pairs[: turn % len(pairs)]:
                time.sleep(seconds / 2)  # torch's threads spin for a while after their last work
                guess = pair.rates[-1] if pair.rates else max(pair.rate(2), pair.rate(4))
                pair.rate(max(round(guess * seconds / 5), 1))  # to warm up
                pair.rates.append(pair.rate(max(round(guess * seconds), 2)))
                pair.verify()
    medians = {pair.contender: statistics.median(pair.rates) for pair in pairs}
    peers = {contender: rate for contender, rate in medians.items() if OURS not in contender.name}
    for pair in pairs:
        median = medians[pair.contender]
        yield {
            "workload": workload,
            "contender": pair.contender.name,
            "keeps": pair.contender.keeps,
            "passes_per_s": median,
            "gbps": median * sum(array.nbytes for array in passes[0].values()) / 1e9,
            "rounds": pair.rates,
            "ratio_to_best": median / max(peers.values()),
            "ratio_to_best_keeping": median / max(rate for peer, rate in peers.items() if peer.keeps),
            "verified_passes": pair.verified,
        }


def run(workloads: list[str], rounds: int, seconds: float, shrink: int) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("numpy", "torch", "pyzmq")}
    pool = np.random.default_rng(0).integers(1 << 64, size=ROTATION // shrink // 8, dtype=np.uint64)
    results: list[dict[str, Any]] = []
    with tensorferry.testing.workers("peers", arena="1GiB", flags=["--segment", str(ROTATION // shrink)]):
        for workload in workloads:
            tensors, size = WORKLOADS[workload]
            results += measure(workload, rotation(pool, tensors, max(size // shrink, 8)), rounds, seconds)
    machine = {"cores": CORES, "python": platform.python_version(), **versions}
    return {"machine": machine, "shrink": shrink, "results": results, "targets": list(check_targets(results))}


def check_targets(results: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for workload, against, target in TARGETS:
        measured = [r for r in results if r["workload"] == workload]
        peers = [r for r in measured if OURS not in r["contender"]]
        rivals = [r for r in peers if (r["keeps"] if against == "keeps" else against in r["contender"])]
        for ours in (r for r in measured if r not in peers):
            best = max(rivals, key=lambda r: r["passes_per_s"])
            yield {
                "workload": workload,
                "contender": ours["contender"],
                "peer": best["contender"],
                "ratio": ours["passes_per_s"] / best["passes_per_s"],
                "target": target,
            }


def table(report: dict[str, Any]) -> str:
    row = "{:<10}{:<38}{:<6}{:>9}{:>16}{:>7}{:>9}{:>17}".format
    lines = [", ".join(f"{name} {value}" for name, value in report["machine"].items()), ""]
    lines += [
        row("WORKLOAD", "CONTENDER", "KEEPS", "PASSES/S", "MIN-MAX", "GB/S", "TO BEST", "TO BEST KEEPING")
    ]
    for r in report["results"]:
        rates = f"{r['passes_per_s']:.1f}", f"{min(r['rounds']):.0f}-{max(r['rounds']):.0f}"
        figures = (f"{r[key]:.2f}" for key in ("gbps", "ratio_to_best", "ratio_to_best_keeping"))
        lines.append(row(r["workload"], r["contender"], "yes" if r["keeps"] else "no", *rates, *figures))
    lines += [
        "",
        "PASSES/S is the median of the rounds. KEEPS: the consumer may keep a pass, which otherwise the next",
        "one overwrites. The ratios are to the fastest peer of this run, and to the fastest that keeps.",
    ]
    lines.append("")
    for t in report["targets"]:
        verdict = "met" if t["ratio"] >= t["target"] else "MISSED"
        ratio = f"{t['contender']}: {t['ratio']:.2f} of {t['peer']}"
        lines.append(f"{t['workload']}, {ratio}; target {t['target']}, {verdict}")
    if report["shrink"] > 1:
        lines.append(
            f"Every size was divided by {report['shrink']}, so these are not the workloads' figures."
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--quick", action="store_true", help="take fewer and shorter rounds")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="in place of all; may be repeated"
    )
    parser.add_argument(
        "--shrink", type=int, choices=[1, 8, 64], default=1, help="divide every size, for tests"
    )
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rounds, seconds = (3, 0.1) if args.quick else (7, 0.3)
    try:
        report = run(args.workload or list(WORKLOADS), rounds, seconds / args.shrink, args.shrink)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"the peers need {error.name}; install it")
    except tensorferry.Error as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2) if args.json else table(report))


if __name__ == "__main__":
    main()
