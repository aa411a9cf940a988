"""Conversions drop nothing that gives an array its meaning."""

import numpy as np
import pytest
from support import numbered, take

from tensorferry import Blocks, InvalidError, Raw


@pytest.mark.parametrize(
    "numbers",
    [[1234567890123456789, 12345678901234567891], [-1, 2**63 - 1], [np.uint64(2**53 + 1), np.int8(1)]],
)
def test_integers_arrive_exact(a, numbers):
    a.send("a/inbox", {"x": numbers})
    assert a.recv("inbox")["x"].tolist() == [int(number) for number in numbers]


class WithUnit(np.ndarray):
    def __array_finalize__(self, _):
        self.unit = "m"


class Labelled:
    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([-1, 2**63 + 1], "no integer type"),
        ([2**64], "not a regular array"),
        ([0.5, 2**53 + 1], "cannot hold"),
        (np.ma.masked_array([1, 2], [True, False]), "mask"),
        ([np.ma.masked_array([1, 2], [True, False])], "mask"),
        (np.ones(2).view(WithUnit), "more than its numbers"),
        (Labelled(), "numpy.asarray"),
    ],
)
def test_what_would_lose_something_is_refused_by_name(a, value, words):
    with pytest.raises(InvalidError, match=f"tensor 'x': .*{words}"):
        a.send("a/inbox", {"x": value})


def test_any_integer_type_will_do(a, torch):
    for one in np.int32(1), np.uint64(1), torch.tensor(1):
        tensors = {
            "blocks": Blocks(np.ones((2, 2)), [one], one),
            "raw": Raw(b"a", "U8", [one]),
            **numbered(7),
        }
        a.send("a/inbox", tensors, ttl=one * 20, timeout=one * 20)
        a.recv_many("inbox", one)[0].requeue()
        assert take(a) == 7
        a.reserve({"x": (one, "U8")}).abort()
        assert a.emit("generation.progress", done=one, total=one)
