"""Views that a forked child inherits keep their bytes for as long as it has them."""

import os
import resource

import numpy as np
import pytest
from support import KIB, MIB, WAIT_LIMIT, churn, eventually, expect_empty, expect_used, python

FAMILY = """
    client = tensorferry.connect("{worker}")
    with client.recv("inbox") as p:
        x, y = p["x"], p["y"]
    for _ in range({generations}):
        if os.fork():
            del x, y
            client.close()
            os._exit(0)
    print("forked")
    input()
    print((x == 1).all(), (y == 2).all())
    del x
    input()
    print((y == 2).all())
    del y
    input()
"""


def tell(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline()


@pytest.mark.parametrize(("worker", "generations"), [("a", 1), ("b", 1), ("b", 2)])
def test_a_child_keeps_each_view_after_its_parent_has_gone(a, b, worker, generations):
    a.send(f"{worker}/inbox", {"x": np.full(MIB, 1, np.uint8), "y": np.full(MIB, 2, np.uint8), "z": b"3"})
    with python(FAMILY.format(worker=worker, generations=generations)) as family:
        assert family.stdout.readline() == "forked\n"
        family.wait(WAIT_LIMIT)
        expect_used(a, 2 * MIB)
        assert "a forked child of client" in str({"a": a, "b": b}[worker].status()["holders"])
        churn(a)
        assert tell(family) == "True True\n"
        expect_used(a, MIB)
        churn(a)
        assert tell(family) == "True\n"
        expect_empty(a, b)
        tell(family)


def test_a_child_keeps_its_views_when_its_worker_dies(a, b, pool):
    a.send("b/inbox", {"x": np.full(MIB, 1, np.uint8), "y": np.full(MIB, 2, np.uint8)})
    with python(FAMILY.format(worker="b", generations=1)) as family:
        assert family.stdout.readline() == "forked\n"
        family.wait(WAIT_LIMIT)
        pool.kill("b")
        churn(a)
        assert tell(family) == "True True\n"
        assert tell(family) == "True\n"
        expect_empty(a)
        tell(family)


def test_the_workers_of_a_data_loader_read_what_their_parent_has_let_go(a, torch):
    a.send("a/inbox", {"x": np.full((4, 256 * KIB), 1, np.uint8)})
    with python("""
        import torch.utils.data
        rows = [tensorferry.connect("a").recv("inbox")["x"]]
        read, write = os.pipe()

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, i):
                os.read(read, 1)
                return int(rows[0][i].max())

        batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork"))
        rows.clear()
        print("forked")
        input()
        os.write(write, b"....")
        print([int(batch) for batch in batches])
        input()
    """) as process:
        assert process.stdout.readline() == "forked\n"
        churn(a)
        assert tell(process) == "[1, 1, 1, 1]\n"
        expect_empty(a)


def test_a_worker_that_is_short_of_descriptors_still_holds_for_a_child(a, pool):
    a.send("a/inbox", {"x": np.full(MIB, 1, np.uint8), "y": np.full(MIB, 2, np.uint8)})
    with python(
        FAMILY.format(worker="a", generations=1).replace("for _ in", "input()\n    for _ in")
    ) as family:
        eventually(lambda: not a.status()["channels"])
        limit = len(os.listdir(f"/proc/{pool.pid('a')}/fd")) + 12
        resource.prlimit(pool.pid("a"), resource.RLIMIT_NOFILE, (limit, limit))
        assert tell(family) == "forked\n"
        family.wait(WAIT_LIMIT)
        eventually(lambda: a.status()["holders"][0]["name"].startswith("a forked child"), a.status)
        assert tell(family) == "True True\n"
