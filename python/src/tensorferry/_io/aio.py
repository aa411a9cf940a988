"""Waiting in asyncio for what the connection's background thread reports."""

from __future__ import annotations

from collections.abc import Callable

from .._native import Inbox


async def until(
    watch: Callable[[Callable[[], None]], bool], too_late: Callable[[], None] = lambda: None
) -> None:
    """Gives watch a callback for any thread, and waits for that, unless watch returns False.
    Once the asyncio loop has closed, the callback calls too_late instead."""
    import asyncio

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def signal() -> None:
        try:
            loop.call_soon_threadsafe(event.set)
        except RuntimeError:
            too_late()

    if watch(signal):
        await event.wait()


async def arrival(inbox: Inbox, too_late: Callable[[], None] = lambda: None) -> None:
    """Waits until the inbox has a frame. Another task may take it first."""
    watchers = []

    def watch(callback: Callable[[], None]) -> bool:
        watchers.append(callback)
        return inbox.watch(callback)

    try:
        await until(watch, too_late)
    finally:
        for callback in watchers:
            inbox.unwatch(callback)


async def answered(call: Inbox) -> Inbox:
    """Waits until a call has its answer. If the task is cancelled, the call is withdrawn."""
    try:
        await arrival(call, call.close)
    except BaseException:
        call.close()
        raise
    return call
