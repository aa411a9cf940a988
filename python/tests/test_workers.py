"""Workers that start late, die and come back, and what the client leaves behind."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    KIB,
    MIB,
    WAIT_LIMIT,
    churn,
    cli,
    eventually,
    expect_consumers,
    expect_empty,
    expect_used,
    mappings,
    noise,
    numbered,
    pause,
    python,
    run_python,
    take,
)

import tensorferry
import tensorferry.testing


def test_connect_waits_for_the_worker(pool):
    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(tensorferry.connect, "a", wait=WAIT_LIMIT, name="early")
        pool.start("a")
        with connecting.result() as client:
            client.send("a/inbox", numbered(1))
            with client.recv("inbox"):
                assert client.worker == "a" and "early" in cli("status", "--worker", "a", "--json")


def test_start_waits_for_a_worker_that_is_slow_to_answer(pool, monkeypatch):
    def time_out_once(*_, **__):
        monkeypatch.undo()
        raise tensorferry.Timeout("worker 'a' does not answer")

    monkeypatch.setattr(tensorferry.testing, "connect", time_out_once)
    pool.start("a")
    with tensorferry.connect("a", wait=0) as client:
        assert client.status()["state"] == "available"


def test_a_long_or_shared_runtime_directory_is_found_as_the_worker_finds_it(program, tmp_path):
    directory = tmp_path / ("long" * 30)
    directory.mkdir(0o755)
    (directory / "in use").touch()
    with tensorferry.testing.workers(arena="4MiB") as pool:
        pool._env["TENSORFERRY_DIR"] = pool.dir = str(directory)
        try:
            pool.start("é")
            assert pool.connect("é").status()["name"] == "é"
        finally:
            pool.dir = os.environ["TENSORFERRY_DIR"]
    assert directory.stat().st_mode & 0o077


def test_after_a_restart_calls_in_flight_fail_and_the_next_reconnects(a, pool):
    a.send("a/inbox", {"x": noise(MIB)})
    p, reservation = a.recv("inbox"), a.reserve({"x": (KIB, "U8")})
    unread = a.send("a/unread", numbered(1))
    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(a.recv, "other")
        expect_consumers(a, 2)
        pool.kill("a")
        with pytest.raises(tensorferry.WorkerLostError, match="'a'"):
            blocked.result(WAIT_LIMIT)
    assert [outcome.result for outcome in unread.done.exception(WAIT_LIMIT).outcomes] == ["unknown"]
    with pytest.raises(tensorferry.UnreachableError, match="'a'"):
        a.send("a/inbox", numbered(2), timeout=0)

    pool.start("a")
    transfer = a.send("a/inbox", numbered(3))
    with a.recv("inbox") as new:
        churn(a)
        assert np.array_equal(p["x"], noise(MIB))
        reservation["x"][:] = 1
        with pytest.raises(tensorferry.WorkerLostError):
            reservation.send("a/inbox")
        p.fail("this is of the earlier life")
        p.close()
        assert new["x"][0] == 3
    transfer.done.result(WAIT_LIMIT)
    expect_empty(a)


@pytest.mark.parametrize("closed", [False, True])
def test_views_move_to_their_owner_when_the_readers_worker_dies(a, b, pool, closed):
    a.send("b/inbox", {"x": noise(MIB), "y": noise(2 * MIB)})
    a.send("b/inbox", {"x": noise(KIB)})
    unread = a.send("b/inbox", {"x": noise(3 * MIB)})
    with b.recv("inbox") as p:
        x = p["x"]
    spent = b.recv("inbox")
    spent.finish()
    spent.release("x")
    expect_used(a, 4 * MIB)
    if closed:
        b.close()
    pool.kill("b")
    assert isinstance(unread.done.exception(WAIT_LIMIT), tensorferry.WorkerLostError)
    expect_used(a, MIB)
    churn(a)
    assert np.array_equal(x, noise(MIB))
    del x
    expect_empty(a)
    spent.close()
    eventually(lambda: a.status()["clients"] == 1)


def test_views_outlive_their_owner(a, b, pool):
    a.send("b/inbox", {"x": noise(MIB)})
    with b.recv("inbox") as p:
        pool.kill("a")
        pool.start("a")
        with pool.connect("a") as again:
            again.send("b/inbox", numbered(2, MIB))
        assert take(b) == 2 and np.array_equal(p["x"], noise(MIB))
    expect_empty(b)


def test_retired_segments_are_unmapped(pool):
    gc.collect()
    before = set(mappings())
    pool.start("a", "--retire-after", "50ms")
    with pool.connect("a") as a:
        for n in range(2):
            a.send("a/inbox", numbered(n, 9 * MIB))
            assert set(mappings()) - before
            assert take(a) == n
            eventually(lambda: set(mappings()) <= before, mappings)


def test_spilled_passes_arrive(pool, tmp_path):
    pool.start("a", "--spill", str(tmp_path), "--spill-after", "1ms")
    with pool.connect("a") as a:
        a.send("a/inbox", numbered(1, 17 * MIB))
        assert a.status()["arena"]["spilled_bytes"] >= 17 * MIB
        assert take(a) == 1
        eventually(lambda: a.status()["arena"]["spilled_bytes"] == 0)


def resources():
    threads = [thread for thread in threading.enumerate() if thread.name != "tensorferry-copy"]
    return len(os.listdir("/proc/self/fd")), len(threads), len(mappings())


@pytest.mark.parametrize("end", ["close", "drop", "kill"])
def test_a_client_leaves_no_descriptor_thread_or_mapping(pool, end):
    pool.start("a")
    pool.start("b")
    gc.collect()
    before = resources()
    gc.disable()
    try:
        a, b = pool.connect("a"), pool.connect("b")
        for size in 8, 8, 5 * MIB:
            a.send("b/inbox", numbered(1, size), timeout=3600)
            view = b.recv("inbox", timeout=3600)["x"]
        a.reserve({"x": (1, "U8")})
        if end == "close":
            a.close()
            b.close()
        elif end == "drop":
            del a, b
        else:
            pool.kill("b")
            pool.kill("a")
        assert view[-1] == 1
        del view
        eventually(lambda: all(map(int.__le__, resources(), before)), lambda: (before, resources()))
    finally:
        gc.enable()


def test_running_out_of_descriptors_is_named_and_loses_no_pass(a):
    a.send("a/inbox", numbered(1))
    output = run_python("""
        import resource
        client = tensorferry.connect("a")
        os.close(lowest := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest, lowest))
        try:
            client.recv("inbox")
        except tensorferry.Error as error:
            print(error)
    """)
    assert "ulimit -n" in output and take(a) == 1


def test_testing_starts_and_stops_workers(program, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_DIR", "before")
    with tensorferry.testing.workers("a", arena=4 * MIB) as pool:
        assert tensorferry.connect("a").status()["device"]["kind"] == "cpu"
        with pytest.raises(tensorferry.Error, match="running already"):
            pool.start("a")
        with pytest.raises(tensorferry.Error, match="'b' did not start.*no-such-flag"):
            pool.start("b", "--no-such-flag")
        pid = pool.pid("a")
    assert os.environ["TENSORFERRY_DIR"] == "before"
    assert not os.path.exists(pool.dir) and not os.path.exists(f"/proc/{pid}")
    monkeypatch.setenv("TENSORFERRY_BIN", "/no/such/program")
    with pytest.raises(tensorferry.Error, match="TENSORFERRY_BIN"), tensorferry.testing.workers("a"):
        pass


def test_testing_workers_die_with_their_parent_and_not_with_its_children(pool, monkeypatch):
    monkeypatch.setenv("TMPDIR", pool.dir)
    with (
        python("""
        import tensorferry.testing
        with tensorferry.testing.workers("a", arena="4MiB") as pool:
            if not os.fork():
                sys.exit()
            os.wait()
            if os.fork():
                print(pool.dir)
            sys.stdin.read()
    """) as parent,
        tensorferry.connect("a", dir=parent.stdout.readline().strip()) as client,
    ):
        transfer = client.send("a/inbox", numbered(1))
        parent.kill()
        assert isinstance(transfer.done.exception(WAIT_LIMIT), tensorferry.Error)


def test_connecting_to_a_stopped_worker_ends_with_its_wait(a, pool):
    with ThreadPoolExecutor() as threads:
        pause(pool.pid("a"))
        try:
            error = threads.submit(tensorferry.connect, "a", wait=0.5).exception(WAIT_LIMIT)
        finally:
            os.kill(pool.pid("a"), signal.SIGCONT)
    assert isinstance(error, tensorferry.Timeout) and "does not answer" in str(error)
