import numpy as np
from stalled import Stalled
from support import MIB, eventually, expect_waiting_sends


def test_copied_counts_bytes_as_they_arrive(a):
    with Stalled(10 * MIB, readable=6 * MIB) as source:
        with a.reserve({"all": (16 * MIB, np.uint8)}):
            transfer = a.send("a/inbox", {"x": source.array}, block=False)
            expect_waiting_sends(a)
            assert transfer.copied() == (0, 10 * MIB)
        eventually(lambda: 5 * MIB <= transfer.copied()[0] <= 6 * MIB, transfer.copied)
        assert not transfer.staged.done()
    eventually(transfer.staged.done)
    assert transfer.copied() == (10 * MIB, 10 * MIB)
