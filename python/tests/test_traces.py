"""A traceparent, as Python gives and reads it. These workers export nothing, so it arrives as it was given."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import WAIT_LIMIT

import tensorferry

X = {"x": np.arange(4)}
TRACE, SPAN = "5e" * 16, "7a" * 8


def parent(number):
    return f"00-{TRACE}-{number:016x}-01"


def reserved(client, traceparent):
    client.reserve({"x": (4, "I64")}).send("b/inbox", traceparent=traceparent)


SENDS = [
    lambda client, given: client.send("b/inbox", X, traceparent=given),
    lambda client, given: client.send_object("b/inbox", [X], traceparent=given),
    lambda client, given: client.send_batch([tensorferry.Message("b/inbox", X, traceparent=given)]),
    lambda client, given: asyncio.run(client.asend("b/inbox", X, traceparent=given)),
    lambda client, given: asyncio.run(client.asend_object("b/inbox", [X], traceparent=given)),
    reserved,
]


def test_every_send_carries_its_own_traceparent(a, b):
    for number, send in enumerate(SENDS, 1):
        for given, want in (parent(number), parent(number)), (None, None), ("", None):
            send(a, given)
            with b.recv("inbox", timeout=WAIT_LIMIT) as received:
                assert (received.traceparent, received.metadata) == (want, {})


def test_a_key_keeps_its_traceparent(a, b):
    a.publish("k", X, traceparent=f"01-{TRACE}-{SPAN}-01-later")
    a.publish_object("o", X, traceparent=parent(2))
    assert b.fetch("a/k", ["x"]).traceparent == f"00-{TRACE}-{SPAN}-01"
    assert b.fetch("a/o").traceparent == parent(2)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("nonsense", "'nonsense' is malformed: it must be 00, a trace id of 32 digits"),
        (parent(1) + "\n", "it must be 00"),
        (parent(1) + "-more", "it must be 00"),
        (parent(1).upper(), "it must be 00"),
        ("ff" + parent(1)[2:], "it must be 00"),
        (parent(0), "its span id is zero"),
        (f"00-{'0' * 32}-{SPAN}-01", "its trace id is zero"),
        (parent(1).encode(), "the traceparent must be a str, not bytes"),
    ],
)
def test_a_malformed_traceparent_is_refused_before_anything_is_sent(b, given, why):
    submissions = [
        lambda client, given: client.submit("g", X, traceparent=given),
        lambda client, given: client.submit_job(X, channel="c", traceparent=given),
    ]
    for send in SENDS + submissions:
        with pytest.raises(tensorferry.InvalidError, match=re.escape(why)):
            send(b, given)
    assert b.status()["passes_staged"] == 0


def test_a_job_brings_its_traceparent_to_the_runner_and_back(a, b):
    def run(job):
        job.result_metadata["saw"] = job.input.traceparent
        return X

    with ThreadPoolExecutor(1) as thread, b:
        thread.submit(b.serve_jobs, run, "work")
        job = a.submit_job(X, channel="work", patience=WAIT_LIMIT, traceparent=parent(1))
        with job.result(timeout=WAIT_LIMIT) as result:
            assert (result.metadata["saw"], result.traceparent) == (parent(1), parent(1))


GRAPH = """
name: g
inputs: [x]
walks:
  main: [{node: p, inputs: [x], outputs: {y: client}}]
placement: [{nodes: [p], workers: [b]}]
"""


def test_a_request_brings_its_traceparent_to_the_node(pool, b, tmp_path):
    (tmp_path / "g.yaml").write_text(GRAPH)
    b.deploy(tmp_path / "g.yaml")
    runner, seen = tensorferry.Runner("g", "b", dir=pool.dir), []

    @runner.node()
    def p(batch):
        seen.extend(task.traceparent for task in batch)
        return [{"y": task["x"]} for task in batch]

    with ThreadPoolExecutor(1) as thread:
        thread.submit(runner.serve)
        try:
            for given in parent(1), None:
                b.submit("g", X, timeout=WAIT_LIMIT, traceparent=given).result()
        finally:
            runner.stop()
    assert seen == [parent(1), None]
