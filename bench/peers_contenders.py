"""The contenders of peers.py. Each has a producer and a consumer, tuned as an expert user would."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import importlib
import itertools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import tensorferry

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
#: Sends the pass of that number, and waits for its acknowledgement.
Send = Callable[[int], object]
#: Receives a pass, hands it to a function, and acknowledges it.
Receive = Callable[[Callable[[Tensors], object]], object]

CORES = len(os.sched_getaffinity(0))
THREADS = min(CORES, 8)
WAIT_LIMIT = 60  # seconds after which the other side is taken for dead
OURS = "tensorferry"
THREADED_COPY = 128 << 10  # the bytes of the smallest tensor that is worth sharing among threads
GLOO_JOIN = 128 << 10  # the bytes of a tensor below which joining is cheaper than a message each
HEADER_LIMIT = 64 << 10  # the bytes that a message has for its prefix
ALIGNMENT = 64


class Link(NamedTuple):
    """What one side of a contender is given."""

    pipe: Connection
    directory: str  # it is removed at the end, with all in /dev/shm that starts with its name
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


@functools.lru_cache
def prefix_for(header: bytes) -> bytes:
    """Returns what comes before the tensors in a single message: its own length, the header and padding."""
    length = (4 + len(header) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    return (length.to_bytes(4, "little") + header).ljust(length, b"\0")


def read_prefix(message: memoryview) -> bytes:
    return message[: int.from_bytes(message[:4], "little")].tobytes()


def views_after(prefix: bytes, message: memoryview) -> Tensors:
    return views(prefix[4:], message[len(prefix) :])


def _reuse_freed_memory() -> None:
    """Makes malloc reuse the memory of messages, rather than fault in new pages for each."""
    for option, value in (-8, 1), (-4, 0), (-1, 1 << 30):  # M_ARENA_MAX, M_MMAP_MAX, M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(option, value)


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
    _reuse_freed_memory()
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
        if link.size < len(passes[i]) * THREADED_COPY:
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


def _gloo_group(link: Link, rank: int) -> Any:
    """Returns the backend itself, whose calls skip the checks of torch.distributed's functions."""
    distributed = importlib.import_module("torch.distributed")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(f"{link.directory}/gloo", 2)
    return distributed.ProcessGroupGloo(store, rank, 2, datetime.timedelta(seconds=WAIT_LIMIT))


def gloo_producer(link: Link, passes: list[Tensors]) -> Send:
    import torch

    group = _gloo_group(link, 0)
    joined = link.size < len(passes[0]) * GLOO_JOIN
    sources = [[] if joined else [torch.from_numpy(a) for a in one.values()] for one in passes]
    acknowledgement = [torch.empty(1, dtype=torch.uint8)]

    @functools.lru_cache
    def first_message(header: bytes) -> tuple[list[torch.Tensor], list[Array]]:
        prefix = prefix_for(header)
        message = memoryview(bytearray(prefix) + bytes(link.size if joined else 0))
        targets = list(views_after(prefix, message).values()) if joined else []
        return [torch.frombuffer(message, dtype=torch.uint8)], targets

    def send(i: int) -> None:
        message, targets = first_message(describe(passes[i]))
        for target, source in zip(targets, passes[i].values(), strict=False):
            target[...] = source
        works = [group.send(message, 1, 0)]
        works += [group.send([source], 1, 0) for source in sources[i]]
        works.append(group.recv(acknowledgement, 1, 0))
        for work in works:
            work.wait()

    return send


def gloo_consumer(link: Link) -> Receive:
    import torch

    _reuse_freed_memory()
    group = _gloo_group(link, 1)
    acknowledgement = [torch.zeros(1, dtype=torch.uint8)]

    def receive(use: Callable[[Tensors], object]) -> None:
        # Each pass gets memory of its own, so it may be kept. A message may be shorter than its buffer.
        buffer = np.empty(HEADER_LIMIT + link.size, np.uint8)
        group.recv([torch.from_numpy(buffer)], 0, 0).wait()
        tensors = views_after(read_prefix(buffer.data), buffer.data)
        if link.size >= len(tensors) * GLOO_JOIN:
            works = [group.recv([torch.from_numpy(array)], 0, 0) for array in tensors.values()]
            for work in works:
                work.wait()
        use(tensors)
        group.send(acknowledgement, 0, 0).wait()

    return receive


class _Iceoryx:
    """One side's node, with the service for passes and a pair of events to wake and be woken."""

    def __init__(self, link: Link, side: str, other: str) -> None:
        iox2 = importlib.import_module("iceoryx2")
        iox2.set_log_level(iox2.LogLevel.Error)
        # The listener's socket has a long name, so only a short path to the directory leaves room for it.
        directory = os.open(link.directory, os.O_DIRECTORY)
        link.cleanup.callback(os.close, directory)
        config = iox2.config.default()
        config.global_cfg.root_path = iox2.Path.new(f"/proc/self/fd/{directory}")
        config.global_cfg.prefix = iox2.FileName.new(os.path.basename(link.directory))
        builder = iox2.NodeBuilder.new().config(config).signal_handling_mode(iox2.SignalHandlingMode.Disabled)
        node = builder.create(iox2.ServiceType.Ipc)

        def event(name: str) -> Any:
            builder = node.service_builder(iox2.ServiceName.new(name)).event()
            return builder.max_listeners(1).max_notifiers(1).event_id_max_value(0).open_or_create()

        self.capacity = HEADER_LIMIT + link.size
        self.passes = (
            node.service_builder(iox2.ServiceName.new("passes"))
            .publish_subscribe(iox2.Slice[ctypes.c_uint8])
            .payload_alignment(iox2.Alignment.new(ALIGNMENT))
            .max_publishers(1)
            .max_subscribers(1)
            .subscriber_max_buffer_size(1)
            .subscriber_max_borrowed_samples(4)  # so many passes may be kept
            .open_or_create()
        )
        link.cleanup.callback(delattr, self, "passes")  # the node ends with its last service
        self.notifier = event(other).notifier_builder().create()
        link.cleanup.callback(self.notifier.delete)
        self._listener = event(side).listener_builder().create()
        link.cleanup.callback(self._listener.delete)
        self._limit = iox2.Duration.from_secs(WAIT_LIMIT)

    def wait(self) -> None:
        """Sleeps until the other side notifies."""
        if not self._listener.timed_wait(self._limit):
            raise TimeoutError(f"the other side of iceoryx2 was silent for {WAIT_LIMIT} seconds")

    def memory(self, address: int) -> memoryview:
        return memoryview((ctypes.c_uint8 * self.capacity).from_address(address)).cast("B")


def iceoryx_producer(link: Link, passes: list[Tensors]) -> Send:
    import torch

    side = _Iceoryx(link, "producer", "consumer")
    publisher = side.passes.publisher_builder().initial_max_slice_len(side.capacity).create()
    link.cleanup.callback(publisher.delete)
    link.pipe.send_bytes(b"")  # the services exist
    link.pipe.recv_bytes()  # the consumer has subscribed
    threaded = link.size >= len(passes[0]) * THREADED_COPY
    sources = [[torch.from_numpy(a) for a in one.values()] for one in passes if threaded]

    # The same few samples come round again, so their views are made once.
    @functools.lru_cache
    def places(address: int, prefix: bytes) -> tuple[memoryview, list[Any]]:
        memory = side.memory(address)
        arrays = views_after(prefix, memory).values()
        return memory[: len(prefix)], [torch.from_numpy(a) if threaded else a for a in arrays]

    def send(i: int) -> None:
        prefix = prefix_for(describe(passes[i]))
        sample = publisher.loan_slice_uninit(side.capacity)
        start, targets = places(sample.payload_ptr, prefix)
        start[:] = prefix
        if threaded:
            torch._foreach_copy_(targets, sources[i])
        else:
            for target, source in zip(targets, passes[i].values(), strict=True):
                target[...] = source
        sample.assume_init().send()
        side.notifier.notify()
        side.wait()

    return send


def iceoryx_consumer(link: Link) -> Receive:
    link.pipe.recv_bytes()
    side = _Iceoryx(link, "consumer", "producer")
    subscriber = side.passes.subscriber_builder().create()
    link.cleanup.callback(subscriber.delete)
    link.pipe.send_bytes(b"")
    memory = functools.lru_cache(side.memory)
    tensors = functools.lru_cache(lambda address, prefix: views_after(prefix, memory(address)))

    def receive(use: Callable[[Tensors], object]) -> None:
        side.wait()
        sample = subscriber.receive()
        address = sample.payload_ptr
        use(tensors(address, read_prefix(memory(address))))
        sample.delete()
        side.notifier.notify()

    return receive


class Contender(NamedTuple):
    name: str
    keeps: bool  # whether the consumer may keep a pass while the next ones come
    producer: Callable[[Link, list[Tensors]], Send]
    consumer: Callable[[Link], Receive]
    needs: tuple[str, ...] = ()  # packages, by their names on PyPI


CONTENDERS = [
    Contender(f"{OURS}, from torch", True, ferry_torch_producer, ferry_consumer, ("torch",)),
    Contender(f"{OURS}, from NumPy", True, ferry_producer, ferry_consumer),
    Contender(
        "torch.multiprocessing, fresh tensors", True, torch_fresh_producer, torch_fresh_consumer, ("torch",)
    ),
    Contender(
        "torch.multiprocessing, reused buffer",
        False,
        torch_reused_producer,
        torch_reused_consumer,
        ("torch",),
    ),
    Contender("pyzmq, copy=False", True, zmq_producer, zmq_consumer, ("pyzmq",)),
    Contender("shared_memory, segment per pass", True, shm_fresh_producer, shm_fresh_consumer),
    Contender("shared_memory, reused buffer", False, shm_reused_producer, shm_reused_consumer),
    Contender("torch.distributed, gloo", True, gloo_producer, gloo_consumer, ("torch",)),
    # Its consumer may keep as many passes as the service was created for. torch copies its large tensors.
    Contender("iceoryx2, blocking", True, iceoryx_producer, iceoryx_consumer, ("iceoryx2", "torch")),
]
