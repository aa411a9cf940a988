"""Subscribing to events, and emitting them."""

import signal

import pytest
from support import WAIT_LIMIT

import tensorferry


def test_a_pass_ends_in_one_terminal_event(a):
    with a.events(follow=True, new=True, timeout=WAIT_LIMIT) as events:
        a.send("a/inbox", {"x": b"abc"})
        a.recv("inbox").close()
        seen = [next(events) for _ in range(4)]
    assert [e["kind"].removeprefix("request.") for e in seen] == [
        "received",
        "admitted",
        "execution_started",
        "completed",
    ]
    assert (seen[-1]["class"], seen[-1]["subjects"]["to"]) == ("terminal", "a/inbox")
    assert list(a.events(cursor=seen[1]["cursor"])) == seen[2:]


def test_operations(a):
    with a.operation() as generation:
        assert generation.emit("generation.started", subjects={"request": "é 7\n"}) == "accepted"
        with generation.operation() as prefill:
            prefill.emit("prefill.progress", done=3, total=4)
        assert generation.emit("generation.completed", summary="fine") == "accepted"
        assert generation.emit("generation.failed") == "terminal_failed"
        assert generation.emit("generation.first_token") == "rejected_cancelled"
    a.operation().cancel()
    assert a.emit("kv.eviction") == "accepted"

    events = [e for e in a.events() if e["kind"].split(".")[0] not in ("node", "resource", "events")]
    assert [e["kind"] for e in events] == [
        "generation.started",
        "prefill.progress",
        "operation.abandoned",
        "generation.completed",
        "kv.eviction",
    ]
    assert events[0]["subjects"]["request"] == "é 7\n"
    assert (events[1]["parent"], events[1]["progress"]) == (events[0]["operation"], {"done": 3, "total": 4})
    assert a.status()["events"]["slots_used"] == 0


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("generation.begun", {}, "not a kind"),
        ("request.completed", {}, "only the worker"),
        ("kv.trim", {"summary": "x" * 513}, "512"),
        ("kv.trim", {"subjects": {"n": 7}}, "must be a str"),
        ("kv.trim", {"done": -1}, "must be an integer from 0"),
    ],
)
def test_bad_events_are_refused(a, kind, fields, cause):
    with pytest.raises(tensorferry.InvalidError, match=cause):
        a.emit(kind, **fields)
    assert a.emit("kv.trim") == "accepted"


def test_a_cursor_from_another_life_gives_a_gap(pool, a):
    following = a.events(follow=True, timeout=WAIT_LIMIT)
    pool.kill("a", signal.SIGTERM)
    assert list(following)[-1]["kind"] == "node.stopped"
    pool.start("a")
    gap, snapshot, health = a.events(cursor=following.cursor)
    assert (gap["kind"], health["kind"]) == ("stream.gap", "stream.health")
    assert "node.accepting" in [e["kind"] for e in snapshot["snapshot"]["conditions"]]
    with pytest.raises(tensorferry.InvalidError, match="future"):
        a.events(cursor=gap["cursor"] + "00")


def test_timeout_and_a_lost_worker(pool, a):
    events = a.events(follow=True, new=True, timeout=0.05)
    with pytest.raises(TimeoutError, match="no event came"):
        next(events)
    pool.kill("a")
    with pytest.raises(tensorferry.WorkerLostError):
        next(events)
