"""Measures tensorferry beside NIXL and Mooncake's transfer engine, between two hosts over TCP.

The hosts are network namespaces, joined by a veth and with no route out. One pass is in
flight, and the contenders take turns. Bytes are verified outside the timing.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from hosts_contenders import (
    CONTENDERS,
    DEVICE,
    PASSES,
    RECEIVER,
    SENDER,
    SOURCE_BYTES,
    TARGET_BYTES,
    TRANSPORTS,
    Contender,
    Link,
)
from peers_contenders import CORES, OURS, Array

PROGRAM = os.environ.get("TENSORFERRY_BIN", "tensorferry")
ROUNDS = 5
TIME_LIMIT = 50  # seconds; a slow machine takes fewer rounds to stay within it
SECONDS = 0.12  # of a turn's timed passes, of which there are at least two
WAIT_LIMIT = 20  # seconds after which a process is taken for stuck
WORKLOADS = list(dict.fromkeys(one.workload for one in PASSES))


class Failure(Exception):
    """A process did not start, or did not answer."""


def python(call: str) -> list[str]:
    """Returns the command that makes that call of this module."""
    folder = str(Path(__file__).resolve().parent)
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {folder!r}); import hosts; hosts.{call}"]


def sources() -> Array:
    return np.random.default_rng(0).integers(1 << 64, size=SOURCE_BYTES // 8, dtype=np.uint64).view(np.uint8)


def serve(contender: int, sends: bool, orders_fd: int, pipe_fd: int) -> None:
    """One side of a contender. An order is the passes to move, or a number of bytes to checksum and erase."""
    orders = Connection(orders_fd)
    memory = sources() if sends else np.full(TARGET_BYTES, 0, np.uint8)
    side = CONTENDERS[contender].start(Link(sends, memory, Connection(pipe_fd)))
    orders.send("ready")
    while True:
        while side.poll and not orders.poll():
            for _ in range(1000):
                side.poll()
        match orders.recv():
            case int(size):
                checksum = zlib.crc32(memory[:size].data)
                memory[:size] = 0
                orders.send(checksum)
            case (numbers, verify) if side.move:
                start = time.monotonic()
                for number in numbers:
                    side.move(number, verify)
                orders.send((start, time.monotonic()))
            case _:
                orders.send(())


class Host:
    """A network namespace with a /sys of its own, where UCX looks for devices."""

    def __init__(self, address: str, directory: Path) -> None:
        self.address = address
        self.directory = directory
        directory.mkdir(mode=0o700)
        script = "mount -t sysfs sysfs /sys && ip link set lo up && echo && exec sleep infinity"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script], stdout=subprocess.PIPE
        )
        if not self._holder.stdout or not self._holder.stdout.readline():
            raise Failure("cannot make a network namespace")
        self.pid = self._holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={os.getcwd()}"]
        self._enter += ["env", f"TENSORFERRY_DIR={directory}"]

    def run(self, *command: str) -> str:
        """Runs a command until it succeeds, since it may need a process that is still starting."""
        deadline = time.monotonic() + WAIT_LIMIT
        while True:
            result = subprocess.run(
                [*self._enter, *command], capture_output=True, text=True, check=False, timeout=WAIT_LIMIT
            )
            if not result.returncode:
                return result.stdout
            if time.monotonic() > deadline:
                raise Failure(f"{' '.join(command)}: {result.stderr}")
            time.sleep(0.1)

    def start(self, command: list[str], log: Path, fds: tuple[int, ...] = ()) -> subprocess.Popen[bytes]:
        with log.open("ab") as output:
            return subprocess.Popen([*self._enter, *command], stdout=output, stderr=output, pass_fds=fds)

    def pool_status(self, worker: str) -> Any:
        status = self.run(PROGRAM, "status", "--worker", worker, "--json")
        return json.loads(status).get("pool", {})  # a worker that is still starting has none

    def bytes_received(self) -> int:
        return int(Path(f"/proc/{self.pid}/root/sys/class/net/{DEVICE}/statistics/rx_bytes").read_text())


def join(sender: Host, receiver: Host) -> None:
    sender.run(
        "ip", "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", str(receiver.pid)
    )
    for host in sender, receiver:
        host.run("ip", "address", "add", f"{host.address}/24", "dev", DEVICE)
        host.run("ip", "link", "set", DEVICE, "up")
    # The kernel may take a second to report the link as up, and until then UCX does not use it.
    for host in sender, receiver:
        host.run("grep", "-x", "up", f"/sys/class/net/{DEVICE}/operstate")


def start_pool(sender: Host, receiver: Host, log: Path) -> None:
    """Starts a coordinator, and on each host a worker for each transport."""
    state = str(sender.directory / "coordinator")
    sender.start([PROGRAM, "coordinator", "--listen", f"{SENDER}:7400", "--state", state], log)
    token = sender.directory / "token"
    token.write_text(sender.run(PROGRAM, "token", "create", "--state", state, "--reusable"))
    for host, suffix in (sender, "a"), (receiver, "b"):
        for port, transport in enumerate(TRANSPORTS, 7410):
            name = f"{transport}-{suffix}"
            command = [PROGRAM, "worker", "--name", name, "--transport", transport, "--join-file", str(token)]
            command += [
                "--listen",
                f"{host.address}:{port}",
                "--state",
                str(host.directory / f"state-{name}"),
            ]
            command += ["--device", "cpu", "--arena", "1GiB", "--segment", "256MiB"]
            host.start(command, log)
    try:
        for transport in TRANSPORTS:
            deadline = time.monotonic() + WAIT_LIMIT
            while f"{transport}-b" not in sender.pool_status(f"{transport}-a").get("members", []):
                if time.monotonic() > deadline:
                    raise Failure(f"worker {transport}-b did not join the pool")
                time.sleep(0.1)
    except Failure as error:
        raise Failure(f"{error}\n{log.read_text()}") from None


def check_links(sender: Host) -> None:
    for transport in TRANSPORTS:
        links = {link["peer"]: link["transport"] for link in sender.pool_status(f"{transport}-a")["links"]}
        if links.get(f"{transport}-b") != transport:
            raise Failure(f"the link that should use {transport} does not: {links}")


class Pair:
    """A contender's two processes. They are stopped between its turns, since some of them spin."""

    def __init__(self, contender: Contender, sender: Host, receiver: Host) -> None:
        self.contender = contender
        self.rates: dict[str, list[float]] = {workload: [] for workload in WORKLOADS}
        self._receiver = receiver
        self._orders: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        index = CONTENDERS.index(contender)
        self._log = sender.directory / f"contender-{index}.log"
        for host, pipe in zip((sender, receiver), socket.socketpair(), strict=True):
            ours, theirs = socket.socketpair()
            with theirs, pipe:
                fds = (theirs.fileno(), pipe.fileno())
                call = f"serve({index}, {host is sender}, *{fds})"
                self._processes.append(host.start(python(call), self._log, fds))
            self._orders.append(Connection(ours.detach()))

    def signal(self, number: signal.Signals) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _answer(self, orders: Connection) -> Any:
        try:
            if orders.poll(WAIT_LIMIT):
                return orders.recv()
            cause = f"gave no answer within {WAIT_LIMIT} s"
        except (EOFError, ConnectionError):
            cause = "ended"
        raise Failure(f"{self.contender.name} {cause}:\n{self._log.read_text(errors='replace')[-2000:]}")

    def answers(self) -> list[Any]:
        return [self._answer(orders) for orders in self._orders]

    def _move(self, numbers: list[int], verify: bool) -> float:
        """Moves those passes, and returns the seconds from the first side's start to the last side's end."""
        for orders in self._orders:
            orders.send((numbers, verify))
        times: list[float] = list(itertools.chain(*self.answers()))
        return max(times) - min(times)

    def take_turn(self, workload: str, turn: int, checksums: list[int]) -> None:
        """Moves one pass that is verified, and then those that are timed."""
        numbers = [number for number, one in enumerate(PASSES) if one.workload == workload]
        rotation = itertools.islice(itertools.cycle(numbers), turn, None)
        first = next(rotation)
        size = PASSES[first].size * len(PASSES[first].offsets)
        seconds = self._move([first], verify=True)
        self._orders[1].send(size)
        if self._answer(self._orders[1]) != checksums[first]:
            sys.exit(f"{self.contender.name} delivered other bytes than were sent")
        rates = self.rates[workload]
        count = max(round(SECONDS * rates[-1] / size if rates else SECONDS / seconds), 2)
        before = self._receiver.bytes_received()
        seconds = self._move(list(itertools.islice(rotation, count)), verify=False)
        if self._receiver.bytes_received() - before < count * size:
            sys.exit(f"the bytes of {self.contender.name} did not all cross {DEVICE}")
        rates.append(count * size / seconds)


def expected_checksums() -> list[int]:
    source = sources()
    return [zlib.crc32(np.concatenate(list(one.tensors(source).values())).data) for one in PASSES]


def leave_out(pair: Pair, error: Failure) -> None:
    """Goes on without a peer that has failed. A failure of tensorferry ends the run."""
    if pair.contender.library == OURS:
        raise error
    pair.signal(signal.SIGKILL)
    print(f"Left out, because {error}\n", flush=True)


def measure(sender: Host, receiver: Host) -> list[Pair]:
    deadline = time.monotonic() + TIME_LIMIT
    checksums = expected_checksums()
    pairs = []
    for contender in CONTENDERS:
        pair = Pair(contender, sender, receiver)
        try:
            pair.answers()
            pair.signal(signal.SIGSTOP)
            pairs.append(pair)
        except Failure as error:
            leave_out(pair, error)
    for turn in range(ROUNDS + 1):
        start = time.monotonic()
        for pair in pairs[turn:] + pairs[:turn]:
            pair.signal(signal.SIGCONT)
            try:
                for workload in WORKLOADS:
                    pair.take_turn(workload, turn, checksums)
                pair.signal(signal.SIGSTOP)
            except Failure as error:
                leave_out(pair, error)
                pairs.remove(pair)
        now = time.monotonic()
        if turn and now + (now - start) > deadline:
            break
    return pairs


def table(pairs: list[Pair]) -> str:
    """Leaves out the first round, in which connections are made and pages are first touched."""
    rounds = len(pairs[0].rates[WORKLOADS[0]]) - 1
    lines = [f"GB/s on {CORES} cores: the median of {rounds} rounds, and their range", ""]
    lines.append(" " * 40 + "".join(f"{workload:>20}" for workload in WORKLOADS))
    for pair in sorted(pairs, key=lambda pair: pair.contender.library, reverse=True):
        columns = [[rate / 1e9 for rate in pair.rates[workload][1:]] for workload in WORKLOADS]
        cells = [f"{statistics.median(rates):.2f} ({min(rates):.2f}-{max(rates):.2f})" for rates in columns]
        lines.append(f"{pair.contender.name:40}" + "".join(f"{cell:>20}" for cell in cells))
    return "\n".join(lines)


def run(directory: str) -> None:
    """Is the first process of a PID namespace, so that all the others end with it."""
    try:
        sender = Host(SENDER, Path(directory, "a"))
        receiver = Host(RECEIVER, Path(directory, "b"))
        join(sender, receiver)
        start_pool(sender, receiver, Path(directory, "pool.log"))
        pairs = measure(sender, receiver)
        check_links(sender)
        print(table(pairs))
    except Failure as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    with tempfile.TemporaryDirectory(prefix="hosts-") as directory:
        try:
            sys.exit(subprocess.call([*unshare, *python(f"run({directory!r})")]))
        except KeyboardInterrupt:
            sys.exit("interrupted")


if __name__ == "__main__":
    main()
