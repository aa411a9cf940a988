"""Frames travel on rings in shared memory, and a pass that repeats is described once."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    KIB,
    WAIT_LIMIT,
    eventually,
    expect_empty,
    noise,
    numbered,
    pause,
    python,
    run_python,
    take,
)

import tensorferry

# The words of docs/internals/protocol.md: how much each side has written.
SENT, RECEIVED = 0, 512

FIND_RING = """
import ctypes
def ring():
    (line,) = [line for line in open("/proc/self/maps") if "tensorferry-ring" in line]
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    return np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint8)
"""


def rings():
    """Returns whole lines, which have the inode: a new ring may take the address of one that has just gone."""
    return {line for line in Path("/proc/self/maps").read_text().splitlines() if "-ring" in line}


@pytest.fixture
def counted(pool):
    """A client, and a function that says how many bytes have gone through one direction of its rings."""
    pool.start("a")
    others = rings()
    with pool.connect("a") as client:
        (line,) = rings() - others
        address = int(line.split("-")[0], 16)
        yield client, lambda word: ctypes.c_uint64.from_address(address + word).value


def step(number, tensors=256):
    return {f"request.{i}": np.full(number % 5 + 1, i + number, np.int32) for i in range(tensors)}


def check(client, wanted, channel="inbox"):
    with client.recv(channel, timeout=WAIT_LIMIT) as p:
        assert list(p) == list(wanted)
        assert all(np.array_equal(p[name], value) for name, value in wanted.items())


def test_a_repeated_pass_takes_a_few_bytes_each_way(counted):
    client, bytes_so_far = counted
    sizes = []
    for _ in range(3):
        before = bytes_so_far(SENT), bytes_so_far(RECEIVED)
        client.send("a/inbox", step(0))
        check(client, step(0))
        sizes.append((bytes_so_far(SENT) - before[0], bytes_so_far(RECEIVED) - before[1]))
    assert min(sizes[0]) > 256 * 16
    assert 0 < max(sizes[2]) < 200


def test_more_layouts_than_slots_arrive_right_through_a_peer(a, b):
    order = [n % 3 for n in range(9)] + list(range(40)) + [39, 0, 38, 1]
    for n in order:
        a.send("b/inbox", step(n, 20 + n))
    for n in order:
        check(b, step(n, 20 + n))
    expect_empty(a, b)


def test_rows_and_empty_tensors_lie_where_their_one_place_says(a, b):
    rows = noise(7 * 3).reshape(7, 3)
    sent = {"none": np.empty(0), "r": tensorferry.Rows(rows), "gap": np.empty((0, 2)), "x": noise(65, 1)}
    wanted = {
        "none": sent["none"],
        **{f"r.{i}": rows[i] for i in range(7)},
        "gap": sent["gap"],
        "x": sent["x"],
    }
    for _ in range(2):  # by a round trip, and then in a lease
        a.send_batch([tensorferry.Message("b/inbox", sent), tensorferry.Message("a/inbox", sent)])
        check(b, wanted)
        check(a, wanted)


def test_a_layout_that_came_for_a_withdrawn_call_is_still_known(a, pool):
    with pool.connect("a") as producer:
        producer.send("a/inbox", step(1))
        pause(pool.pid("a"))
        try:
            with pytest.raises(tensorferry.Error, match="does not answer"):
                a.recv("inbox", timeout=0.01)
        finally:
            os.kill(pool.pid("a"), signal.SIGCONT)
        check(a, step(1))


def test_frames_larger_than_a_ring_wait_for_a_stopped_worker(a, pool):
    large = step(0, 20_000)
    pause(pool.pid("a"))
    try:
        transfers = [a.send("a/inbox", large, block=False) for _ in range(2)]
    finally:
        os.kill(pool.pid("a"), signal.SIGCONT)
    for transfer in transfers:
        check(a, large)
        transfer.done.result(WAIT_LIMIT)


def test_verdicts_that_outgrow_the_ring_are_written_at_exit(a):
    count = 8000  # their frames take more than a ring
    transfer = a.send_batch([tensorferry.Message("a/inbox", numbered(n)) for n in range(count)])
    run_python(f"""
        client, kept = tensorferry.connect("a"), []
        while len(kept) < {count}:
            kept += client.recv_many("inbox", {count})
        for p in kept:
            len(p)
    """)
    transfer.done.result(WAIT_LIMIT)


@pytest.mark.parametrize("where", ["ring()[:]", "ring()[:1024]", "ring()[4096:]", "ring()[640:648]"])
def test_a_client_that_scribbles_over_its_ring_harms_only_itself(a, pool, where):
    a.send("a/held", numbered(7, 64 * KIB))
    source = f"""{FIND_RING}
client = tensorferry.connect("a")
view = client.recv("held")["x"]
print("holding", flush=True)
random = np.random.default_rng(1)
stop = time.monotonic() + 0.3
while time.monotonic() < stop:
    try:
        client.send("a/junk", {{"x": b"x"}}, block=False, timeout=0.05)
        {where} = random.integers(256, size={where}.size, dtype=np.uint8)
    except (tensorferry.Error, ValueError):
        break
print("done", flush=True)
input()
print((view == 7).all(), flush=True)
input()
"""
    with python(source) as scribbler:
        assert scribbler.stdout.readline() == "holding\n"
        ended = threading.Thread(target=scribbler.stdout.readline)
        ended.start()
        while ended.is_alive():
            a.send("a/inbox", numbered(1, 64 * KIB))
            assert take(a) == 1
        print(file=scribbler.stdin, flush=True)
        assert scribbler.stdout.readline() == "True\n"
    for channel in "held", "junk":
        eventually(lambda: a.status()["clients"] == 1)
        a.purge(f"a/{channel}")
    expect_empty(a)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_that_ends_or_stops_in_the_middle_of_a_frame_holds_nobody_up(a, how):
    source = f"""{FIND_RING}
client = tensorferry.connect("a")
client.send("a/inbox", {{"x": np.full(1, 5)}})
words, written = ring().view(np.uint64), int(ring().view(np.uint64)[0])
ring()[4096 + written :][:8] = [200, 0, 0, 0, 0, 0x9B, 12, 1]  # the start of a Send of 200 bytes
words[0] = written + 8
os.kill(os.getpid(), {int(how)})
"""
    with python(source) as halting:
        os.waitid(os.P_PID, halting.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert take(a) == 5
        for n in range(100):
            a.send("a/inbox", numbered(n))
            assert take(a) == n
    eventually(lambda: a.status()["clients"] == 1)
    expect_empty(a)


def test_a_sender_that_never_waits_learns_that_its_worker_has_gone(a, pool):
    first = a.send("a/inbox", numbered(0), block=False)
    pool.kill("a")
    deadline = time.monotonic() + WAIT_LIMIT
    while not first.done.done():
        assert time.monotonic() < deadline
    assert isinstance(first.done.exception(), tensorferry.WorkerLostError)


def test_a_sender_whose_waits_are_all_short_learns_that_its_worker_has_gone(a, pool):
    transfer = a.send("a/inbox", numbered(0))
    killer = threading.Timer(0.1, pool.kill, ["a"])
    killer.start()
    waits_since = 0
    with pytest.raises(tensorferry.WorkerLostError):
        while waits_since < 5:
            waits_since += not killer.is_alive()
            with contextlib.suppress(TimeoutError):
                transfer.done.result(0.002)
    killer.join()


def wake_ups(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/status")
    lines = [line for status in tasks for line in status.read_text().splitlines() if "ctxt_switches" in line]
    return sum(int(line.split()[1]) for line in lines)


def test_a_waiting_consumer_and_its_worker_sleep(a, pool):
    with python('print(flush=True); tensorferry.connect("a").recv("never")') as consumer:
        consumer.stdout.readline()
        eventually(lambda: a.status()["channels"])

        def is_quiet():
            before = wake_ups(consumer.pid) + wake_ups(pool.pid("a"))
            time.sleep(0.3)
            return wake_ups(consumer.pid) + wake_ups(pool.pid("a")) - before < 20

        eventually(is_quiet)
