"""The contenders of hosts.py. Each has a process on the sending host and one on the receiving host.

The peers' libraries may probe addresses, so only those processes import them.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from peers_contenders import OURS, WAIT_LIMIT, Array

import tensorferry

DEVICE = "veth0"
SENDER = "192.0.2.1"
RECEIVER = "192.0.2.2"
TRANSPORTS = ["tls", "ucx"]
SOURCE_BYTES = 128 << 20
TARGET_BYTES = 64 << 20


class Pass(NamedTuple):
    """Tensors that are scattered over the sender's memory, and arrive back to back in the receiver's."""

    workload: str
    size: int  # of each tensor
    offsets: list[int]  # in the sender's memory

    def tensors(self, source: Array) -> dict[str, Array]:
        return {f"t{i}": source[offset : offset + self.size] for i, offset in enumerate(self.offsets)}

    def addresses(self, base: int, sends: bool) -> list[int]:
        offsets = self.offsets if sends else range(0, self.size * len(self.offsets), self.size)
        return [base + offset for offset in offsets]


def cut(workload: str, tensors: int, size: int) -> list[Pass]:
    offsets = np.random.default_rng(0).permutation(SOURCE_BYTES // size) * size
    return [Pass(workload, size, row.tolist()) for row in offsets.reshape(-1, tensors)]


PASSES = cut("large", 1, 64 << 20) + cut("kv", 32, 1 << 20)


class Link(NamedTuple):
    """What one side of a contender is given."""

    sends: bool
    memory: Array  # the sender's sources, or the receiver's target
    pipe: Connection  # to the other side, for setting up

    @property
    def address(self) -> str:
        return SENDER if self.sends else RECEIVER

    def exchange(self, value: object) -> Any:
        self.pipe.send(value)
        return self.pipe.recv()


class Side(NamedTuple):
    #: The client, agent or engine, which has to stay alive.
    owner: object
    #: Does this side's part of the pass of that number. If the flag is set, the bytes must end in the target.
    move: Callable[[int, bool], object] | None = None
    #: Is called again and again between orders, for a library that has to be polled.
    poll: Callable[[], object] | None = None


def copy_out(received: tensorferry.Pass, target: Array) -> None:
    arrays = [array for _, array in received.items()]
    np.concatenate(arrays, out=target[: sum(array.nbytes for array in arrays)])


def ferry_send(transport: str, link: Link) -> Side:
    client = tensorferry.connect(f"{transport}-{'a' if link.sends else 'b'}")
    passes = [one.tensors(link.memory) for one in PASSES] if link.sends else []

    def send(number: int, _: bool) -> None:
        client.send(f"{transport}-b/inbox", passes[number]).done.result(WAIT_LIMIT)

    def receive(_: int, verify: bool) -> None:
        with client.recv("inbox", timeout=WAIT_LIMIT) as received:
            if verify:
                copy_out(received, link.memory)

    return Side(client, send if link.sends else receive)


def ferry_fetch(transport: str, link: Link) -> Side:
    client = tensorferry.connect(f"{transport}-{'a' if link.sends else 'b'}")
    if link.sends:
        for number, one in enumerate(PASSES):
            client.publish(f"pass-{number}", one.tensors(link.memory))
        return Side(client)

    def fetch(number: int, verify: bool) -> None:
        with client.fetch(f"{transport}-a/pass-{number}", timeout=WAIT_LIMIT) as received:
            if verify:
                copy_out(received, link.memory)

    return Side(client, fetch)


def nixl(operation: str, thread: bool, settings: dict[str, str], link: Link) -> Side:
    os.environ.update(settings, UCX_TLS="tcp", UCX_NET_DEVICES=DEVICE)
    library = importlib.import_module("nixl_cu12")
    agent = library.nixl_agent(link.address, library.nixl_agent_config(enable_prog_thread=thread))
    base = link.memory.ctypes.data
    agent.register_memory([(base, link.memory.nbytes, 0, "")], "DRAM")
    metadata, remote_base = link.exchange((agent.get_agent_metadata(), base))
    remote = agent.add_remote_agent(metadata)
    if link.sends != (operation == "WRITE"):
        return Side(agent, poll=None if thread else agent.get_new_notifs)

    def extents(one: Pass, base: int, sends: bool) -> Any:
        return agent.get_xfer_descs(
            [(address, one.size, 0) for address in one.addresses(base, sends)], "DRAM"
        )

    requests = [
        agent.initialize_xfer(
            operation, extents(one, base, link.sends), extents(one, remote_base, not link.sends), remote
        )
        for one in PASSES
    ]

    def move(number: int, _: bool) -> None:
        state = agent.transfer(requests[number])
        while state == "PROC":
            state = agent.check_xfer_state(requests[number])
        if state != "DONE":
            raise RuntimeError(f"the transfer ended in {state}")

    return Side(agent, move)


def mooncake(operation: str, settings: dict[str, str], link: Link) -> Side:
    os.environ.update(settings, MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1")
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    base = link.memory.ctypes.data

    def check(call: str, status: int) -> None:
        if status:
            raise RuntimeError(f"{call} returned {status}")

    check("initialize", engine.initialize(link.address, "P2PHANDSHAKE", "tcp", ""))
    check("register_memory", engine.register_memory(base, link.memory.nbytes))
    remote, remote_base = link.exchange((f"{link.address}:{engine.get_rpc_port()}", base))
    if link.sends != (operation == "WRITE"):
        return Side(engine)
    transfer = engine.batch_transfer_sync_write if link.sends else engine.batch_transfer_sync_read
    requests = [
        (
            one.addresses(base, link.sends),
            one.addresses(remote_base, not link.sends),
            [one.size] * len(one.offsets),
        )
        for one in PASSES
    ]
    return Side(engine, lambda number, _: check("the transfer", transfer(remote, *requests[number])))


class Contender(NamedTuple):
    library: str
    method: str
    start: Callable[[Link], Side]

    @property
    def name(self) -> str:
        return f"{self.library}, {self.method}"


def contenders() -> Iterator[Contender]:
    for transport in TRANSPORTS:
        yield Contender(OURS, f"{transport}, send", partial(ferry_send, transport))
        yield Contender(OURS, f"{transport}, staged", partial(ferry_fetch, transport))
    segments = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
    slices = {"MC_TCP_SLICE_SIZE": str(4 << 20)}
    for operation in "READ", "WRITE":
        verb = operation.lower()
        yield Contender("NIXL", f"{verb}, progress thread", partial(nixl, operation, True, {}))
        yield Contender("NIXL", f"{verb}, polled", partial(nixl, operation, False, {}))
        yield Contender("NIXL", f"{verb}, polled, 1 MiB segments", partial(nixl, operation, False, segments))
        yield Contender("Mooncake", verb, partial(mooncake, operation, {}))
        yield Contender("Mooncake", f"{verb}, 4 MiB slices", partial(mooncake, operation, slices))


CONTENDERS = list(contenders())
