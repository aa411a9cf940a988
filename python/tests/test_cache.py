"""The cache, through real workers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from default_rig import has_ended, home_in
from support import KIB, MIB, WAIT_LIMIT, churn, eventually, expect_empty, noise, pause, python, run_python

import tensorferry
from tensorferry import Blocks, InvalidError


def entry(key, size=64 * KIB):
    seed = int.from_bytes(key.encode())
    return {"k": noise(size // 2, seed), "v": noise(size // 2, seed + 1).view(np.int16).reshape(4, -1)}


def put(cache, keys, size=64 * KIB):
    return cache.put({key: entry(key, size) for key in keys})


def check(entries, keys, size=64 * KIB):
    assert len(entries) == len(keys)
    for got, key in zip(entries, keys, strict=True):
        want = entry(key, size)
        assert list(got) == ["k", "v"]
        assert all(
            got[name].dtype == want[name].dtype and np.array_equal(got[name], want[name]) for name in want
        )


def expect(cache, keys, found=None, size=64 * KIB):
    with cache.get(list(keys), timeout=WAIT_LIMIT) as entries:
        check(entries, keys if found is None else found, size)


def status(client):
    (one,) = client.status()["cache"]["caches"]
    return one


def start(pool, name, *flags):
    pool.start(name, *flags)
    return pool.connect(name)


def test_match_and_get_stop_at_the_first_miss(a):
    cache = a.cache("m")
    assert (cache.match(["a"]), len(cache.get(["a"])), cache.match([]), cache.put({})) == (0, 0, 0, 0)
    assert put(cache, "abd") == 3
    assert cache.match(["a", b"b", "c", "d"]) == 2
    assert cache.missing(["x", "a", b"c"]) == ["x", b"c"]
    expect(cache, "abcd", "ab")
    expect(cache, "dad")
    assert a.cache("other").match(["a"]) == 0
    counts = a.status()["cache"]["caches"][0]
    assert [counts[name] for name in ("entries", "bytes", "hits", "misses")] == [3, 192 * KIB, 5, 6]


def test_a_key_that_is_present_copies_nothing_and_keeps_its_value(a):
    cache = a.cache("m")
    put(cache, "a")
    before = a.status()["bytes_staged"]
    assert cache.put({"a": entry("x"), "b": entry("b")}) == 1
    assert a.status()["bytes_staged"] - before == 64 * KIB
    expect(cache, "ab")


def test_blocks_go_in_and_come_out(a, torch):
    cache, paged = a.cache("m"), torch.randn(2, 16, 4, 8).bfloat16()
    cache.put({bytes([255, i]): {"kv": Blocks(paged, [i], 1), "none": torch.ones(0)} for i in (3, 9)})
    target = torch.zeros_like(paged)
    with cache.get([b"\xff\x09", b"\xff\x03", "absent"]) as entries:
        with pytest.raises(InvalidError, match="2 entries, but only 1"):
            entries.copy_into([{}])
        entries.copy_into([{"kv": Blocks(target, [i], 1)} for i in range(3)])
        assert torch.equal(entries[1].to_torch()["kv"], paged[:, 3:4])
    assert torch.equal(target[:, :2], paged[:, [9, 3]])
    assert not target[:, 2:].any()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ok": entry("a"), 7: entry("b")}, "str or bytes, not int"),
        ({"ok": entry("a"), "": entry("b")}, "key 1 has 0 bytes"),
        ({"ok": entry("a"), "x" * 256: entry("b")}, "key 1 has 256 bytes"),
        ({"ok": entry("a"), "bad": {}}, "'bad' must map at least one"),
        ({"ok": entry("a"), "bad": np.ones(3)}, "'bad' must map at least one"),
        ({"ok": entry("a"), "bad": {"k": object()}}, "entry 'bad': tensor 'k'"),
        ({"ok": entry("a"), "bad": {"k": tensorferry.Rows(np.ones((2, 2)))}}, "tensors or Blocks"),
        ([("ok", entry("a"))], "mapping from keys"),
    ],
)
def test_a_bad_put_names_its_cause_and_stores_nothing(a, entries, message):
    cache = a.cache("m")
    with pytest.raises(InvalidError, match=message):
        cache.put(entries)
    with pytest.raises(InvalidError, match="must be a list"):
        cache.match("ok")
    assert cache.match(["ok"]) == 0


def test_the_least_recently_used_go_first_and_a_tail_before_its_head(pool):
    with start(pool, "a", "--cache", "256KiB") as a:
        cache = a.cache("m")
        put(cache, "ab")
        put(cache, "xy")
        assert cache.match(["a", "b"]) == 2
        put(cache, "p")
        assert status(a)["evictions"] == 1
        assert cache.missing(list("abxyp")) == ["y"]
        assert put(cache, "0123456789") == 10
        expect(cache, "0123456789", "0123")


def test_what_is_being_read_is_never_evicted_and_put_still_returns(pool):
    with start(pool, "a", "--cache", "128KiB") as a:
        cache = a.cache("m")
        put(cache, "ab")
        with cache.get(["a", "b"]) as held:
            put(cache, "cd")
            churn(a)
            assert cache.missing(list("abcd")) == ["c", "d"]
            assert cache.clear() == 2
            churn(a)
            check(held, "ab")
        expect_empty(a)


@pytest.mark.parametrize("spill", [False, True])
def test_entries_give_way_to_a_send_that_must_not_wait(pool, tmp_path, spill):
    with start(pool, "a", "--cache", "16MiB", *["--spill", str(tmp_path)] * spill) as a:
        cache = a.cache("m")
        for key in "abcdefghij":
            put(cache, key, MIB)
        a.send("inbox", {"x": noise(3 * MIB), "y": noise(4 * MIB)}, timeout=0)
        expect(cache, "j", size=MIB)
        a.recv("inbox").close()
        a.send("inbox", {"x": noise(15 * MIB)}, timeout=WAIT_LIMIT)
        assert a.status()["arena"]["spilled_bytes"] == 0


def test_a_send_that_waits_gets_the_room_of_entries_once_their_reader_lets_go(pool):
    with start(pool, "a", "--cache", "16MiB") as a:
        cache = a.cache("m")
        put(cache, "abcdefghij", MIB)
        with cache.get(list("abcdefghij")):
            sent = a.send("inbox", {str(i): noise(MIB) for i in range(10)}, block=False)
            eventually(lambda: a.status()["waiting_sends"] == 1)
        sent.accepted.result(WAIT_LIMIT)


def test_a_put_into_an_arena_that_passes_fill_keeps_the_head_that_fits(a):
    cache = a.cache("m")
    with a.reserve({str(i): (MIB, "U8") for i in range(13)}):
        assert put(cache, "abcdefgh", MIB) == 2
        expect(cache, "abcdefgh", "ab", MIB)
    assert put(cache, "z", 17 * MIB) == 0
    expect(cache, "ab", size=MIB)


def test_evicted_entries_move_to_disk_and_come_back(pool, tmp_path):
    flags = "--cache", "256KiB", "--spill", str(tmp_path), "--cache-disk", "1MiB"
    with start(pool, "a", *flags) as a, start(pool, "b") as b:
        cache = a.cache("m")
        put(cache, "abcdefghijkl")
        eventually(lambda: status(a)["bytes"] == 256 * KIB)
        assert (status(a)["disk_entries"], cache.match(list("abcdefghijkl"))) == (8, 12)
        churn(a)
        expect(cache, "kli")
        expect(b.cache("m"), "efg")
        for key in "ABCDEFGHIJKLMNOPQRSTUVWXYZ":
            put(cache, key)
        eventually(lambda: status(a)["bytes"] == 256 * KIB)
        assert 512 * KIB <= status(a)["disk_bytes"] <= MIB
        assert cache.match(["l"]) == 0
        expect(cache, "TUV")
        assert not list(tmp_path.iterdir())
        cache.clear()
        fds = f"/proc/{pool.pid('a')}/fd"
        eventually(
            lambda: not any(str(tmp_path) in os.path.realpath(f"{fds}/{fd}") for fd in os.listdir(fds))
        )


def test_a_host_has_one_cache_whichever_worker_is_asked(pool, a, b):
    assert b.cache("m").match(["a"]) == 0
    put(a.cache("m"), "ac")
    assert put(b.cache("m"), "abcd") == 2
    for client in a, b:
        expect(client.cache("m"), "abcd")
        assert status(client)["bytes"] == 128 * KIB
    with start(pool, "late") as late:
        with late.cache("m").get(list("abcd")) as held:
            pool.kill("b")
            check(held, "abcd")
        expect(late.cache("m"), "abcd", "a")
        assert late.cache("m").clear() == 2
    expect_empty(a)


def test_a_stopped_worker_is_a_miss_and_is_asked_again_when_it_runs(pool, a, b):
    put(b.cache("m"), "a")
    assert a.cache("m").match(["a"]) == 1
    pause(pool.pid("b"))
    try:
        expect(a.cache("m"), "a", "")
    finally:
        os.kill(pool.pid("b"), signal.SIGCONT)
    eventually(lambda: a.cache("m").match(["a"]) == 1)


def test_a_reader_that_is_killed_holds_nothing(a):
    put(a.cache("m"), "a")
    with python(
        'e = tensorferry.connect("a").cache("m").get(["a"]); print(len(e)); time.sleep(60)'
    ) as process:
        assert process.stdout.readline() == "1\n"
        a.cache("m").clear()
    expect_empty(a)


def test_entries_keep_a_default_worker_until_they_are_cleared(program, tmp_path, monkeypatch):
    with home_in(tmp_path, monkeypatch) as home:
        home.configure("idle-exit: 50ms")
        run_python('tensorferry.connect().cache("m").put({"a": {"x": np.arange(3)}})')
        pid = home.pid()
        assert run_python('time.sleep(0.3); print(tensorferry.connect().cache("m").clear())') == "1\n"
        eventually(lambda: has_ended(pid))


def test_the_benchmark_runs(program):
    command = [sys.executable, Path(__file__).resolve().parents[2] / "bench/cache.py", "--quick", "--json"]
    figures = json.loads(subprocess.check_output(command, timeout=300))
    assert [figure["target"] for figure in figures] == [0.8, 0.8, 10, 1.5, 1.5, 400]
    assert all(figure["value"] > 0 for figure in figures)


def test_a_name_that_is_too_long_is_an_error_and_not_a_full_cache(a):
    with pytest.raises(InvalidError, match="entry 'a' has a name above the limit"):
        a.cache("m").put({"a": {"x" * 5000: np.ones(1)}})
