"""Measures the Python client on a GPU, beside what a PyTorch program would do without it.

The first table takes a pass from the GPU to host memory; for tensorferry, until it
has been accepted. The second takes it on to tensors of its own in another process,
with one pass in flight. Bytes are verified outside the timing.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.multiprocessing  # it teaches a Connection to share tensors

import tensorferry
import tensorferry.testing

Tensors = dict[str, torch.Tensor]

WAIT_LIMIT = 30  # seconds after which the other side is taken for dead
CEILING, OURS, OVERLAPPED = "one pinned copy", "tensorferry", "tensorferry, two in flight"
TARGETS = {"kv": 0.9, "large": 0.9}  # of the ceiling
CALLER_TARGET_US = 100
VARIANTS = ("TENSORFERRY_PACK", "kernel"), ("TENSORFERRY_COPY_OVERLAP", "0")


class Setup(NamedTuple):
    device: str
    workloads: dict[str, tuple[int, int]]  # tensors, and bytes each
    pool: int  # the bytes that sources rotate through
    seconds: float  # of each measurement
    matrix: int

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()

    def show(self, value: float, form: str, width: int = 9) -> str:
        return (format(value, form) if self.on_gpu else "-").rjust(width)


_WORKLOADS = {"decode": (256, 8 << 10), "rows": (256, 8 << 10), "kv": (32, 1 << 20), "large": (1, 64 << 20)}
REAL = Setup("cuda:0", _WORKLOADS, 256 << 20, 0.25, 8192)
DRY = Setup("cpu", dict.fromkeys(_WORKLOADS, (4, 1024)), 1 << 14, 0.0, 8)


class Workload:
    """Passes of bf16 tensors that lie scattered in a pool. That of rows is one tensor."""

    def __init__(self, setup: Setup, name: str) -> None:
        count, size = setup.workloads[name]
        self.name, self.size = name, count * size
        self.pool = torch.randint(256, (setup.pool,), dtype=torch.uint8, device=setup.device)
        slots = self.pool.view(torch.bfloat16).view(-1, size // 2)
        self.passes: list[Tensors] = [
            {"h": slots[first : first + count]}
            if name == "rows"
            else {f"t{i}": slots[(first + i) * 7919 % len(slots)] for i in range(count)}
            for first in range(0, len(slots), count)
        ]
        setup.wait()

    def tensors(self, i: int) -> Tensors:
        return self.passes[i % len(self.passes)]

    def sendable(self, i: int) -> dict[str, Any]:
        return {"h": tensorferry.Rows(self.tensors(i)["h"])} if self.name == "rows" else self.tensors(i)


def digest(tensors: Iterable[torch.Tensor]) -> int:
    return zlib.crc32(torch.cat([t.reshape(-1).view(torch.uint8) for t in tensors]).cpu().numpy().data)


class Way(NamedTuple):
    """A way to the host. Its passes are numbered from 0, one after the other."""

    step: Callable[[int], object]
    #: Waits for the last pass, and reports whether it arrived intact.
    finish: Callable[[int], bool]


def torch_ways(setup: Setup, work: Workload) -> dict[str, Way]:
    pinned = torch.empty(work.size, dtype=torch.uint8, pin_memory=setup.on_gpu)
    wholes = work.pool.split(work.size)  # type: ignore[no-untyped-call,unused-ignore]
    first = list(work.tensors(0).values())
    places = list(pinned.view(torch.bfloat16).view(len(first), *first[0].shape))
    fresh: list[torch.Tensor] = []

    def ceiling(i: int) -> None:
        pinned.copy_(wholes[i % len(wholes)], non_blocking=True)
        setup.wait()

    def to_cpu(i: int) -> None:
        fresh[:] = [tensor.cpu() for tensor in work.tensors(i).values()]

    def to_pinned(i: int) -> None:
        for place, tensor in zip(places, work.tensors(i).values(), strict=True):
            place.copy_(tensor, non_blocking=True)
        setup.wait()

    return {
        CEILING: Way(ceiling, lambda i: digest([pinned]) == digest([wholes[i % len(wholes)]])),
        "torch .cpu()": Way(to_cpu, lambda i: digest(fresh) == digest(work.tensors(i).values())),
        "torch pinned copy_": Way(to_pinned, lambda i: digest(places) == digest(work.tensors(i).values())),
    }


def our_way(client: tensorferry.Client, work: Workload, overlap: bool) -> Way:
    """Each pass replaces an earlier one under its key, so no consumer is needed."""
    last: list[tensorferry.Transfer] = []

    def step(i: int) -> None:
        last.append(client.publish(f"k{i % 2}", work.sendable(i), block=not overlap, timeout=WAIT_LIMIT))
        if len(last) == 2:
            last.pop(0).accepted.result()

    def finish(i: int) -> bool:
        last.pop().accepted.result()
        with client.fetch(f"{client.worker}/k{i % 2}", timeout=WAIT_LIMIT) as got:
            return digest(got.to_torch().values()) == digest(work.tensors(i).values())

    return Way(step, finish)


def turns(seconds: float) -> Iterator[int]:
    """Counts for that long, and at least to three."""
    end = time.perf_counter() + seconds
    return itertools.takewhile(lambda i: i < 3 or time.perf_counter() < end, itertools.count())


def drive(way: Way, numbers: Iterable[int]) -> float:
    """Returns the seconds from one pass to the next, with the first left out."""
    times = []
    for i in numbers:
        way.step(i)
        times.append(time.perf_counter())
    if not way.finish(len(times) - 1):
        sys.exit("the bytes that arrived are not those that were sent")
    return (times[-1] - times[0]) / (len(times) - 1)


class Model:
    """A loop of matrix products, queued ahead on a stream of its own."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.count = setup, 10
        self.a, self.b, self.out = torch.randn(3, setup.matrix, setup.matrix, device=setup.device).bfloat16()
        self.cuda: Any = torch.cuda
        self.stream = self.cuda.Stream() if setup.on_gpu else None
        setup.wait()
        self.run(None)
        self.count = min(max(int(self.count * setup.seconds / self.run(None)), 1), 500)

    def mark(self) -> Any:
        if not self.setup.on_gpu:
            return None
        return self.stream.record_event(self.cuda.Event(enable_timing=True))  # type: ignore[union-attr]

    def run(self, beside: Way | None) -> float:
        """Returns the seconds that the loop takes while passes are sent as fast as they go."""
        start = self.mark()
        with self.cuda.stream(self.stream):
            for _ in range(self.count):
                torch.mm(self.a, self.b, out=self.out)
        end = self.mark()
        if beside is not None:
            drive(
                beside, itertools.takewhile(lambda i: i < 2 or (end and not end.query()), itertools.count())
            )
        if end is None:
            return 1.0
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def measure(setup: Setup, model: Model, way: Way) -> tuple[float, float]:
    """Returns the seconds per pass, and by how much the way slows the model."""
    drive(way, turns(setup.seconds / 4))
    seconds, alone = drive(way, turns(setup.seconds)), model.run(None)
    return seconds, model.run(way) / alone - 1


def measure_apart(setup: Setup, variables: dict[str, str]) -> tuple[float, float]:
    """Runs in a new process, since the variables are read once."""
    os.environ.update(variables)
    with tensorferry.connect("a") as client:
        return measure(setup, Model(setup), our_way(client, Workload(setup, "decode"), overlap=False))


def to_host(setup: Setup, client: tensorferry.Client) -> None:
    print(f"{'GPU to host':45}{'GB/s':>9}{'us/pass':>9}{'ceiling':>9}{'slows mm':>9}")
    model = Model(setup)
    for name in setup.workloads:
        work = Workload(setup, name)
        ways = torch_ways(setup, work)
        ways |= {OURS: our_way(client, work, False), OVERLAPPED: our_way(client, work, True)}
        results = {label: measure(setup, model, way) for label, way in ways.items()}
        with tensorferry.connect("cpu") as own:
            results[f"{OURS}, the client's own copy"] = measure(setup, model, our_way(own, work, False))
        for variable, value in VARIANTS if name == "decode" else ():  # the only one with many copies
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                result = child.submit(measure_apart, setup, {variable: value}).result()
            results[f"{variable}={value}"] = result
        for label, (seconds, slowdown) in results.items():
            ratio = results[CEILING][0] / seconds
            figures = (
                (work.size / seconds / 1e9, ".1f"),
                (seconds * 1e6, ".0f"),
                (ratio, ".2f"),
                (slowdown, "+.1%"),
            )
            line = f"{name:8}{label:37}" + "".join(setup.show(*figure) for figure in figures)
            if name in TARGETS and label in (OURS, OVERLAPPED):
                line += verdict(setup, f"{TARGETS[name]}", ratio >= TARGETS[name])
            print(line, flush=True)


def verdict(setup: Setup, target: str, met: bool) -> str:
    return f"  target {target}" + (": met" if met else ": MISSED") * setup.on_gpu


def callers_time(setup: Setup, client: tensorferry.Client) -> None:
    work, times = Workload(setup, "rows"), []
    for i in turns(setup.seconds):
        tensors, start = work.sendable(i), time.perf_counter()
        transfer = client.publish("k0", tensors, block=False)
        times.append(time.perf_counter() - start)
        transfer.accepted.result(WAIT_LIMIT)
    median = statistics.median(times) * 1e6
    line = f"{'rows':8}{'the caller, in a send that does not block':46}{setup.show(median, '.0f')}"
    print(line + verdict(setup, f"{CALLER_TARGET_US} us", median < CALLER_TARGET_US), flush=True)


def answer(pipe: Connection) -> Any:
    if not pipe.poll(WAIT_LIMIT):
        sys.exit("the other process does not answer")
    return pipe.recv()


def consume(setup: Setup, pipe: Connection) -> None:
    """Makes each pass its own, so that the producer could reuse the sources."""
    with tensorferry.connect("a") as client:
        for way, verify in iter(pipe.recv, None):
            pipe.send("ready")
            if way == OURS:
                with client.recv("in", timeout=WAIT_LIMIT) as got:
                    tensors = got.to_torch(setup.device)
            else:
                tensors = {name: shared.clone() for name, shared in pipe.recv().items()}
                setup.wait()
            pipe.send((time.monotonic(), verify and digest(tensors.values())))


def to_other_process(setup: Setup, client: tensorferry.Client) -> None:
    print(f"\n{'GPU to GPU in another process':45}{'p50 us':>9}{'p99 us':>9}{'passes':>9}")
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    consumer = context.Process(target=consume, args=(setup, theirs), daemon=True)
    consumer.start()
    theirs.close()

    def transfer(way: str, tensors: Tensors, verify: bool) -> float:
        pipe.send((way, verify))
        answer(pipe)
        start = time.monotonic()
        if way == OURS:
            client.send("a/in", tensors, timeout=WAIT_LIMIT)
        else:
            pipe.send(tensors)
        end, arrived = answer(pipe)
        if verify and arrived != digest(tensors.values()):
            sys.exit(f"{way}: the bytes that arrived are not those that were sent")
        return float(end) - start

    for work in [Workload(setup, name) for name in setup.workloads]:
        for way in OURS, "torch.multiprocessing":
            for i in range(3):
                transfer(way, work.tensors(i), verify=True)
            times = sorted(transfer(way, work.tensors(i), verify=False) for i in turns(4 * setup.seconds))
            figures = times[len(times) // 2] * 1e6, times[len(times) * 99 // 100] * 1e6, len(times)
            print(f"{work.name:8}{way:37}" + "".join(setup.show(one, ".0f") for one in figures), flush=True)
    pipe.send(None)
    consumer.join(WAIT_LIMIT)
    print("torch.multiprocessing stays on the GPU; tensorferry goes through host memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="run it all on the CPU, and report no times")
    setup = DRY if parser.parse_args().dry_run else REAL
    if setup.on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; --dry-run needs none")
    arena = 4 * setup.pool if setup.on_gpu else 16 << 20
    flags = ["--device", setup.device, "--segment", str(arena // 2)]
    with (
        tensorferry.testing.workers("a", arena=arena, flags=flags) as pool,
        tensorferry.connect("a") as client,
    ):
        pool.start("cpu", "--device", "cpu")  # its clients copy as they do without IPC
        print(f"{client.status()['device']['name']}, torch {torch.__version__}\n")
        to_host(setup, client)
        callers_time(setup, client)
        to_other_process(setup, client)
        for warning in client.status()["warnings"]:
            print("warning:", warning)


if __name__ == "__main__":
    main()
