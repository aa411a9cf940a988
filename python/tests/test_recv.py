import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    KIB,
    MIB,
    WAIT_LIMIT,
    churn,
    eventually,
    expect_consumers,
    expect_empty,
    expect_used,
    mappings,
    noise,
    numbered,
    take,
    used,
)

import tensorferry


def test_a_pass_is_a_mapping_of_read_only_views_of_the_arena(a, b):
    a.send("b/inbox", {"z": noise(8), "y": np.float32([[1, 2]])}, metadata={"request": "7"})
    with b.recv("inbox") as p:
        assert list(p) == ["z", "y"] and "y" in p and p.get("x") is None and "2 tensors" in repr(p)
        assert p.info("y") == tensorferry.TensorInfo("F32", (1, 2), 8)
        with pytest.raises(tensorferry.NotFoundError, match="no tensor 'x'; there are 'z', 'y'"):
            p["x"]
        with pytest.raises(ValueError, match="WRITEABLE"):
            p["z"].flags.writeable = True
        spans = [line.split()[0].split("-") for line in mappings() if " r--s " in line]
        assert any(int(start, 16) <= p["z"].ctypes.data < int(end, 16) for start, end in spans)
        assert pickle.loads(pickle.dumps(p["y"])).tolist() == [[1, 2]]
    with pytest.raises(tensorferry.ClosedError, match="'z' has been released"):
        p["z"]
    with pytest.raises(tensorferry.ClosedError, match="'z' has been released"):
        p.copy_into({"z": noise(8)})
    expect_empty(a, b)


DERIVED = {
    "slice": lambda view: view[:][::1],
    "cast": lambda view: view.view(np.int32).reshape(-1, 2).T.T,
    "memoryview": memoryview,
    "frombuffer": lambda view: np.frombuffer(view[:], np.uint8),
    "subclass": lambda view: np.asarray(view.view(np.recarray)[:])[:],
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_what_is_made_of_a_view_keeps_its_bytes_after_pass_and_client(a, pool, derive):
    pool.start("b")
    transfer = a.send("b/inbox", {"x": noise(MIB), "other": noise(MIB)})
    with pool.connect("b") as b, b.recv("inbox") as p:
        kept = derive(p["x"])
    del b, p
    gc.collect()
    transfer.done.result(WAIT_LIMIT)
    expect_used(a, MIB)
    churn(a)
    assert bytes(kept) == noise(MIB).tobytes()
    del kept
    expect_empty(a)


def test_a_torch_view_keeps_its_bytes(a, torch):
    a.send("a/inbox", {"x": noise(MIB)})
    with a.recv("inbox") as p:
        kept = p.torch_view("x")[KIB:]
        assert any(" rw-p " in line for line in mappings()), "it is a mapping, not a copy"
    churn(a)
    assert np.array_equal(kept.numpy(), noise(MIB)[KIB:])
    del kept
    expect_empty(a)


def test_changing_what_to_torch_gave_changes_nothing_else(a, b, torch):
    a.send(["a/inbox", "b/inbox"], {"ones": torch.ones(5 * MIB // 4), "ids": torch.arange(3)})
    with a.recv("inbox") as first, b.recv("inbox") as second:
        own = first.to_torch("cpu")["ones"].add_(1)
        assert (second["ones"] == 1).all() and (first["ones"] == 1).all()
        assert list(second.to_torch(names=["ids"])) == list(second.to_torch(names="ids")) == ["ids"]
    expect_empty(a, b)
    assert (own == 2).all()


def test_release_and_finish_are_separate(a):
    transfer = a.send("a/inbox", {"x": noise(KIB), "y": noise(2 * KIB), "z": noise(4 * KIB)})
    p = a.recv("inbox")
    y = p["y"]
    p.release("x", "y")
    with pytest.raises(tensorferry.ClosedError):
        p["x"]
    assert used(a) == 7 * KIB and not transfer.done.done()  # the channel holds it until it is finished
    p.finish()
    p.fail("too late")
    transfer.done.result(WAIT_LIMIT)
    expect_used(a, 6 * KIB)
    del y
    expect_used(a, 4 * KIB)
    assert np.array_equal(p["z"], noise(4 * KIB))
    p.release()
    p.release()
    expect_empty(a)


def test_a_dropped_pass_is_finished(a):
    transfer = a.send("a/inbox", numbered(1))
    assert a.recv("inbox", timeout=3600)["x"][0] == 1
    transfer.done.result(WAIT_LIMIT)
    expect_empty(a)


def test_raising_out_of_with_redelivers_twice_and_then_fails(a):
    transfer = a.send("a/inbox", numbered(1))
    a.send("a/inbox", numbered(2))
    for _ in range(5):
        with a.recv("inbox") as p:
            p.requeue()  # which does not count
    for attempt in range(3):
        with pytest.raises(ZeroDivisionError), a.recv("inbox") as p:
            assert (p["x"][0], p.redelivered) == (1, attempt > 0)
            raise ZeroDivisionError
    with pytest.raises(tensorferry.RejectedError, match="3 times"):
        transfer.done.result(WAIT_LIMIT)
    assert take(a) == 2
    expect_empty(a)


def test_closing_a_client_ends_its_passes_as_its_block_ended(a, pool):
    transfer = a.send("a/inbox", numbered(1))
    with pytest.raises(ZeroDivisionError), pool.connect("a") as client:
        p = client.recv("inbox")
        raise ZeroDivisionError
    p.close()
    with pool.connect("a") as client:
        p = client.recv("inbox", timeout=WAIT_LIMIT)
    transfer.done.result(WAIT_LIMIT)
    assert p.redelivered and p["x"][0] == 1
    with pytest.raises(tensorferry.ClosedError, match="'a'"):
        client.status()


def test_recv_many_and_timeouts(a):
    for n in range(5):
        a.send("a/inbox", numbered(n))
    assert [[p["x"][0] for p in a.recv_many("inbox", 3, timeout=0)] for _ in range(2)] == [[0, 1, 2], [3, 4]]
    for timeout in 0, 0.02:
        with pytest.raises(TimeoutError, match="a/inbox") as caught:
            a.recv("inbox", timeout=timeout)
        assert isinstance(caught.value, tensorferry.Error)
    expect_empty(a)


def test_timeouts_that_race_with_deliveries_lose_nothing(a, b):
    got = []
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(lambda: [a.send("b/inbox", numbered(n)) for n in range(300)])

        def poll():
            while True:
                try:
                    got.append(int(b.recv("inbox", timeout=len(got) % 3 * 1e-4)["x"][0]))
                except TimeoutError:
                    return len(got) >= 300

        eventually(poll)
        sent.result()
    assert got == list(range(300))


def test_iteration_closes_each_pass_and_ends_with_the_client(a, b):
    transfers = [a.send("b/inbox", numbered(n)) for n in range(3)]
    with ThreadPoolExecutor(1) as thread:
        kept = thread.submit(lambda: [(p, int(p["x"][0])) for p in b.passes("inbox")])
        try:
            for transfer in transfers:
                transfer.done.result(WAIT_LIMIT)
            expect_used(a, 0)
        finally:
            b.close()
        assert [n for _, n in kept.result(WAIT_LIMIT)] == [0, 1, 2]


def test_keys(a, b):
    with pytest.raises(tensorferry.NotFoundError, match="kv"):
        b.fetch("a/kv")
    with pytest.raises(tensorferry.Timeout):
        b.fetch("a/kv", wait=True, timeout=0.01)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(b.fetch, "a/kv", wait=True, timeout=WAIT_LIMIT)
        first = a.publish("kv", {"k": noise(KIB), "v": noise(KIB, 1)}, metadata={"request": "7"})
        with waiting.result() as p:
            assert (list(p), p.metadata) == (["k", "v"], {"request": "7"})
    with b.fetch("a/kv", ["v"]) as p:
        assert list(p) == ["v"]
        v = p["v"]
    with pytest.raises(tensorferry.NotFoundError, match="missing"):
        b.fetch("a/kv", "missing")
    second = a.publish("kv", numbered(2))
    first.done.result(WAIT_LIMIT)
    assert a.fetch("a/kv")["x"][0] == 2
    b.drop("a/kv")
    second.done.result(WAIT_LIMIT)
    with pytest.raises(tensorferry.NotFoundError):
        b.drop("a/kv")
    with pytest.raises(tensorferry.ExpiredError):
        a.publish("brief", numbered(3), ttl=0.01).done.result(WAIT_LIMIT)
    churn(a)
    assert np.array_equal(v, noise(KIB, 1))
    del v
    expect_empty(a, b)


def test_a_received_pass_can_be_sent_on(a, b):
    a.send("b/inbox", {"x": noise(MIB), "y": noise(3)})
    with b.recv("inbox") as p:
        b.send("a/inbox", p, block=False)
    with a.recv("inbox", timeout=WAIT_LIMIT) as p:
        assert np.array_equal(p["x"], noise(MIB)) and np.array_equal(p["y"], noise(3))
    expect_empty(a, b)


def test_threads_share_one_client(a, b):
    def produce(thread):
        for n in range(100):
            a.send("b/inbox", numbered(thread * 1000 + n, [8, 24 * KIB, 400 * KIB][n % 3]), block=n % 2 == 0)

    with ThreadPoolExecutor(8) as threads:
        consumers = [threads.submit(lambda: [take(b) for _ in range(100)]) for _ in range(4)]
        list(threads.map(produce, range(4)))
        shares = [consumer.result() for consumer in consumers]
    assert sorted(n for share in shares for n in share) == [
        t * 1000 + n for t in range(4) for n in range(100)
    ]
    for share in shares:
        for thread in range(4):
            own = [n for n in share if n // 1000 == thread]
            assert own == sorted(own)
    expect_empty(a, b)


def test_closing_wakes_every_blocked_call(a, pool):
    client = pool.connect("a")
    with ThreadPoolExecutor(4) as threads, a.reserve({"all": (16 * MIB, "U8")}):
        calls = [
            threads.submit(client.fetch, "a/never", wait=True),
            threads.submit(client.send, "a/other", numbered(1)),
            threads.submit(client.reserve, {"x": (1, "U8")}),
            threads.submit(client.recv, "inbox"),
        ]
        expect_consumers(a)
        client.close()
        for call in calls:
            assert isinstance(call.exception(WAIT_LIMIT), tensorferry.ClosedError)
    expect_empty(a)


def test_a_time_out_or_a_miss_names_what_was_probably_meant(a, b):
    with pytest.raises(tensorferry.Timeout, match='did you mean channel "inbox"'):
        b.recv("b/inbox", timeout=0)
    b.publish("a/k", numbered(1))
    with pytest.raises(tensorferry.NotFoundError, match='did you mean "b/a/k"'):
        b.fetch("a/k")


def test_keys_are_listed_and_tested_for(a, b):
    assert a.keys() == []
    for key in ["kv/2", "other", "kv/\u2028é", "kv/1"]:
        a.publish(key, numbered(1))
    assert a.keys("kv/") == ["kv/1", "kv/2", "kv/\u2028é"]
    assert (len(a.keys()), a.keys("v"), b.keys()) == (4, [], [])
    assert a.exists("other") is True
    assert (b.exists("other"), b.exists("a/kv/1"), b.exists("a/kv")) == (False, True, False)
    with pytest.raises(tensorferry.UnreachableError, match='did you mean "a/kv/1"'):
        a.exists("kv/1")
    for call, bad in [
        (a.keys, b"kv"),
        (a.keys, "k" * 256),
        (a.keys, "\ud800"),
        (a.exists, ""),
        (a.exists, 7),
    ]:
        with pytest.raises(tensorferry.InvalidError):
            call(bad)
    for key in a.keys(""):
        b.drop(f"{a.worker}/{key}")
    assert not a.exists("other")
    expect_empty(a, b)


def test_a_list_of_keys_may_take_several_answers(a):
    keys = [f"{i:0255}" for i in range(66_000)]
    for start in range(0, len(keys), 6_000):
        a.send_batch([tensorferry.Message([], {}, key=key) for key in keys[start : start + 6_000]])
    assert a.keys() == keys
