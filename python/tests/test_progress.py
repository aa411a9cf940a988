import numpy as np
from support import eventually, expect_waiting_sends, noise

from tensorferry import _hostcopy

MIB = 1 << 20


def test_copied_counts_bytes_as_they_arrive(a, monkeypatch):
    transfers, seen = [], []
    copy = _hostcopy._copy_all

    def watched(*columns):
        seen.extend(transfer.copied()[0] for transfer in transfers)
        return copy(*columns)

    monkeypatch.setattr(_hostcopy, "_copy_all", watched)
    monkeypatch.setattr(_hostcopy, "_THREADS", 1)
    with a.reserve({"all": (16 * MIB, np.uint8)}):
        transfers.append(a.send("a/inbox", {"x": noise(10 * MIB)}, block=False))
        expect_waiting_sends(a)
        assert transfers[0].copied() == (0, 10 * MIB)
    eventually(transfers[0].staged.done)
    assert seen == [0, 4 * MIB, 8 * MIB]
    assert transfers[0].copied() == (10 * MIB, 10 * MIB)
