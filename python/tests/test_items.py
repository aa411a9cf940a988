"""Views made all at once live and die as those made one by one do."""

import numpy as np
import pytest
from support import churn, expect_empty, expect_used, noise

import tensorferry


def test_each_view_of_items_keeps_only_its_own_tensor(a):
    sent = {f"t{i}": noise((i + 1) << 16, i) for i in range(8)}
    a.send("a/inbox", sent)
    with a.recv("inbox") as p:
        views = dict(p.items())
    assert list(views) == list(sent)
    assert not any(view.flags.writeable for view in views.values())
    kept = views["t5"][100:]
    del views
    expect_used(a, 6 << 16)
    churn(a)
    assert (kept == sent["t5"][100:]).all()
    del kept
    expect_empty(a)


def test_values_has_empty_tensors_and_refuses_released_ones(a):
    a.send("a/inbox", {"x": np.arange(3), "empty": np.zeros((0, 2))})
    a.send("a/inbox", {"x": np.arange(3), "y": np.arange(4)})
    with a.recv("inbox") as p:
        assert [view.shape for view in p.values()] == [(3,), (0, 2)]
    with a.recv("inbox") as p:
        p.release("y")
        with pytest.raises(tensorferry.ClosedError, match="'y'"):
            p.values()
    with pytest.raises(tensorferry.ClosedError):
        p.values()
    expect_empty(a)
