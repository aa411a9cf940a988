import asyncio
import gc
import random

import pytest
from support import (
    MIB,
    WAIT_LIMIT,
    eventually,
    expect_empty,
    expect_waiting_sends,
    full_arena,
    numbered,
    take,
)

import tensorferry


def run(main):
    asyncio.run(asyncio.wait_for(main(), WAIT_LIMIT))


def test_every_form(a, b):
    async def main():
        waiting = asyncio.ensure_future(b.afetch("a/kv", wait=True))
        transfer = await a.asend("b/inbox", numbered(0, MIB))
        await a.asend_batch([tensorferry.Message("b/inbox", numbered(n), key="kv") for n in (1, 2, 3)])
        with await b.arecv("inbox") as p:
            assert p["x"][0] == 0
        await transfer.done
        assert [p["x"][0] for p in await b.arecv_many("inbox", 2)] == [1, 2]
        assert (await waiting)["x"][0] in (1, 2, 3)
        with pytest.raises(tensorferry.Timeout):
            await b.arecv("other", timeout=0.01)
        with pytest.raises(tensorferry.UnreachableError):
            await a.asend("nobody/inbox", numbered(0))
        async for p in b.passes("inbox"):
            assert p["x"][0] == 3
            b.close()

    run(main)


def test_a_dropped_pass_is_finished_without_the_garbage_collector(a):
    async def main():
        transfer = await a.asend("a/inbox", numbered(1))
        await a.arecv("inbox")
        await transfer.done

    gc.disable()
    try:
        run(main)
    finally:
        gc.enable()


def test_cancelling_loses_and_reorders_nothing(a, b):
    chance, got = random.Random(1), []

    async def produce():
        for n in range(300):
            await a.asend("b/inbox", numbered(n))

    async def main():
        producer = asyncio.ensure_future(produce())
        while len(got) < 300:
            task = asyncio.ensure_future(b.arecv_many("inbox", 3))
            for _ in range(chance.randrange(1, 4)):
                await asyncio.sleep(chance.choice([0, 0, 1e-4]))
            task.cancel()
            await asyncio.wait([task])
            for p in [] if task.cancelled() else task.result():
                with p:
                    got.append((int(p["x"][0]), p.redelivered))
        await producer

    run(main)
    assert got == [(n, False) for n in range(300)]
    expect_empty(a, b)


@pytest.mark.parametrize("cancel", [True, False])
def test_closing_requeues_a_pass_that_its_task_never_saw(a, pool, cancel):
    a.send("a/inbox", numbered(1))

    async def main():
        with pool.connect("a") as client:
            task = asyncio.ensure_future(client.arecv("inbox"))
            await asyncio.sleep(0)
            client.status()  # the pass has come by now, but the task has not run
            if cancel:
                task.cancel()
        with pytest.raises(asyncio.CancelledError if cancel else tensorferry.ClosedError):
            await task

    run(main)
    assert take(a) == 1


def test_cancelling_a_send_gives_it_up_but_cancelling_a_step_does_not(a):
    async def main():
        with full_arena(a):
            task = asyncio.ensure_future(a.asend("a/inbox", numbered(1)))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            expect_waiting_sends(a, 0)
            transfer = a.send("a/inbox", numbered(2), block=False)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(transfer.accepted, 0.01)
        await transfer.accepted

    run(main)
    assert take(a) == 2
    expect_empty(a)


def test_reconnecting_does_not_block_the_loop_and_ends_with_the_client(pool):
    pool.start("a")
    client = tensorferry.connect("a", wait=2 * WAIT_LIMIT)
    pool.kill("a")
    eventually(lambda: client._session.current.ended)

    async def main():
        task = asyncio.ensure_future(client.arecv("inbox"))
        await asyncio.sleep(0.05)
        client.close()
        with pytest.raises(tensorferry.ClosedError):
            await task

    run(main)
