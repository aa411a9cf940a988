"""Each mistake raises an error that names it, reserves nothing, and leaves the client working."""

import numpy as np
import pytest
from support import expect_empty, noise, numbered, take

import tensorferry
from tensorferry import Blocks, InvalidError, Message, Raw, Rows

X = np.zeros((4, 2), np.float32)


@pytest.fixture
def refuses(a):
    def check(words, call, *arguments, kind=InvalidError, **options):
        with pytest.raises(kind, match=words):
            call(*arguments, **options)
        expect_empty(a)
        a.send("a/inbox", numbered(1))  # from now on it has a lease
        assert take(a) == 1

    return check


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")
def test_bad_tensors(a, refuses):
    for words, value in [
        ("Python objects", np.array([object()])),
        ("regular array", [[1, 2], [3]]),
        ("regular array", None),
        ("regular array", "text"),
        ("regular array", {"nested": X}),
        ("complex256", np.zeros(1, np.clongdouble)),
        ("datetime64", np.zeros(1, "datetime64[s]")),
        ("not one of safetensors", np.zeros(1, [("field", "u1")])),
        ("big-endian", X.astype(">f4")),
        ("mask", np.ma.masked_array(X)),
        ("no rows", Rows(np.float32(1))),
        ("4 rows and 1 names", Rows(X, ["one"])),
        ("above the limit", Rows(np.zeros(1 << 19, np.uint8))),
        ("block 4 is not among", Blocks(X, [0, 4])),
        ("block -1 is not among", Blocks(X, [-1])),
        ("integers", Blocks(X, [0.5])),
        ("integers", Blocks(X, [[0], [1, 2]])),
        ("no dimension 2", Blocks(X, [0], dim=2)),
        ("takes 3 bytes, and its data has 2", Raw(b"ab", "F6_E2M3", [4])),
        ("whole number of bytes", Raw(b"ab", "F4", [3])),
        ("not a dtype", Raw(b"ab", "F12", [1])),
        ("not a shape", Raw(b"ab", "U8", 2)),
    ]:
        refuses(f"tensor 'bad': .*{words}", a.send, "a/inbox", {"good": X, "bad": value})


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_bad_torch_tensors(a, refuses, torch):
    eye = torch.eye(2)
    for words, value in [
        ("sparse_coo", eye.to_sparse()),
        ("sparse_csr", eye.to_sparse_csr()),
        ("nested", torch.nested.nested_tensor([eye, eye[:1]])),
        ("quantized", torch.quantize_per_tensor(eye, 1.0, 0, torch.qint8)),
        ("meta", eye.to("meta")),
        ("complex32", torch.ones(2, dtype=torch.float16).view(torch.complex32)),
    ]:
        refuses(f"tensor 'bad': .*{words}", a.send, "a/inbox", {"good": eye, "bad": value})


def test_bad_messages(a, refuses):
    good = {"x": X}
    refuses("mapping", a.send, "a/inbox", X)
    refuses("name must be a str, not int", a.send, "a/inbox", {1: X})
    refuses("Unicode", a.send, "a/inbox", {"\ud800": X})
    refuses("limit is 4096", a.send, "a/inbox", {"n" * 5000: X})
    refuses('two tensors.*"x.0"', a.send, "a/inbox", {"x": Rows(X), "x.0": X})
    refuses("metadata 'step' must be a str", a.send, "a/inbox", good, metadata={"step": 1})
    refuses("metadata must be a str", a.send, "a/inbox", good, metadata={1: "step"})
    refuses("metadata must be a mapping", a.send, "a/inbox", good, metadata="step")
    refuses("Unicode", a.send, "a/inbox", good, metadata={"step": "\ud800"})
    refuses("worker name is empty", a.send, "/inbox", good)
    refuses("destination", a.send, None, good)
    refuses("neither an address nor a key", a.send, [], good)
    refuses("control character", a.publish, "two\nlines", good)
    refuses("ttl", a.send, "a/inbox", good, ttl=-1)
    refuses("timeout", a.send, "a/inbox", good, timeout=float("nan"))
    refuses("0 passes", a.send_batch, [])
    refuses("list of Message", a.send_batch, Message("a/inbox", good))
    refuses("list of Message", a.send_batch, [("a/inbox", good)])
    refuses("pass 1: tensor 'x'", a.send_batch, [Message("a/inbox", good), Message("a/inbox", {"x": None})])


def test_bad_requests(a, refuses):
    for wanted in (2, "F12"), (2, None), (-1, "U8"), ([1.5], "U8"), (1 << 70, "U8"), ([1] * 65, "U8"), 2:
        refuses("tensor 'bad'", a.reserve, {"bad": wanted})
    refuses("mapping", a.reserve, [(2, "U8")])
    refuses("16 MiB", a.reserve, {"x": (1 << 40, "U8")}, kind=tensorferry.TooLargeError)
    refuses("empty", a.recv, "")
    refuses("must be a str", a.recv, 1)
    refuses("limit must be an integer from 1", a.recv_many, "inbox", 0)
    refuses("empty", a.fetch, "")
    refuses("0 tensors", a.fetch, "a/key", [])
    refuses("either", tensorferry.connect, "a", device="cuda:0")
    refuses("'../a'", tensorferry.connect, "../a")


def test_unknown_and_dead_workers(a, pool, refuses):
    pool.start("dead")
    pool.kill("dead")
    for worker in "unknown", "dead":
        for call, *arguments in [
            (a.send, f"{worker}/inbox", {"x": noise(1 << 20)}),
            (a.fetch, f"{worker}/key"),
            (lambda name: tensorferry.connect(name, wait=0), worker),
        ]:
            refuses(worker, call, *arguments, kind=tensorferry.UnreachableError)


def test_bad_targets_are_refused_before_anything_is_copied(a):
    a.send("a/inbox", {"good": X + 1, "x": X})
    with a.recv("inbox") as p:
        for words, target in [
            (r"F32\[4, 2\], and its target is F32\[2, 4\]", X.T),
            ("its target is F64", np.zeros((4, 2))),
            ("not a writable", p["x"]),
            ("not a writable", [list(row) for row in X]),
            ("more than once", Blocks(X.copy(), [0, 1, 1, 2])),
            ("more than once", np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4))),
        ]:
            good = X.copy()
            with pytest.raises(InvalidError, match=f"tensor 'x': .*{words}"):
                p.copy_into({"good": good, "x": target})
            assert not good.any()
    expect_empty(a)
