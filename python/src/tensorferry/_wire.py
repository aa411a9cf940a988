"""Frames, as docs/protocol.md describes them: msgpack arrays behind a short header."""

from __future__ import annotations

import math
import struct
from typing import Any

import msgpack  # type: ignore[import-untyped,import-not-found,unused-ignore]

from ._errors import InvalidError

VERSION = 1
MIN_VERSION = 1

HELLO, WELCOME, BYE, LEAVE, SEGMENT, RETIRE, SOURCE, SOURCE_GONE, CANCEL, REPLY, INSPECT = range(1, 12)
SEND, RESERVE, RESERVED, COMMIT, ABORT, PROGRESS, LEND, RECALL, RETURN = range(12, 21)
RECV, FETCH, DELIVER, END, RELEASE, ADOPT, PURGE, DROP = range(21, 29)
IMPORT, UNIMPORT, PULL, NOTE = range(34, 38)
SUBSCRIBE, EVENTS, BEGIN, EMIT, CONCLUDE = range(40, 45)
DEPLOY, UNDEPLOY, SUBMIT, SUBMITTED, OUTPUT, TURN, STEER, TIMED = range(45, 53)
ATTACH, WORK, COMPLETE, STAGE, FORGET, DETACHED = range(53, 59)
WEIGHTS = 60
JOB, JOB_NEWS, JOB_QUERY, ENLIST, ASSIGN, JOB_REPORT, JOB_RESULT, HALT = range(67, 75)

ACCEPTED, DONE = 1, 2  # the steps of a send
FINISH, FAIL, REQUEUE, ABANDON = range(1, 5)  # the verdicts on a pass
TASK_DONE, TASK_FAILED, TASK_NOT_YET, TASK_SKIPPED = range(4)
COMPLETED, FAILED, INTERRUPTED = range(2, 5)  # how a runner ends a job
GRACEFULLY, AT_ONCE = 2, 3  # how one is stopped

ALIGN = 64
JOINED = 1 << 16  # in the first word of a spec
NAME_END = b"\xff"

MAX_FRAME = 64 << 20
MAX_FILES = 64
MAX_DESCRIPTION = 32 << 20
MAX_TENSORS = 1 << 18
MAX_PASSES = 1 << 16
MAX_PARAMS = 1 << 20
MAX_RANK = 64
MAX_REASON = 4096
MAX_WORKER_NAME = 64
MAX_WEIGHTS_HEADER = 16 << 20

HEADER = struct.Struct("<IB")  # the length, and how many file descriptors the frame takes

Frame = tuple[Any, ...]

_packers: list[Any] = []  # idle ones; a packer is costly to make, and cannot be shared


def encode(*fields: object) -> bytes:
    """Encodes a frame. It is safe in a finalizer."""
    try:
        packer = _packers.pop()
    except IndexError:
        packer = msgpack.Packer()
    try:
        body: bytes = packer.pack(fields)
    except UnicodeEncodeError as error:
        raise InvalidError(f"{error.object[:80]!r} is not valid Unicode text") from None
    if len(body) < 1 << 20:  # else it would keep that much memory
        _packers.append(packer)
    elif len(body) > MAX_FRAME:
        raise InvalidError(f"a request of {len(body)} bytes is above the limit of {MAX_FRAME}")
    return HEADER.pack(len(body), 0) + body


def decode(body: bytes | bytearray) -> Frame:
    frame: Frame = msgpack.unpackb(body, use_list=False)
    return frame


def align(size: int) -> int:
    return (size + ALIGN - 1) & -ALIGN


def seconds(what: str, value: float | None) -> float | None:
    """Checks a time-out or a ttl. None and infinity mean for ever."""
    try:
        if value is None or value == math.inf:
            return None
        if value >= 0:
            return min(float(value), 1e9)
    except TypeError:
        pass
    raise InvalidError(f"{what} must be None or a number of seconds that is not negative, not {value!r}")


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidError(f"{what} must be a str, not {type(value).__name__}")
    return value


def reason(words: str) -> str:
    """Cuts words to the length of a reason, and replaces what is not valid Unicode."""
    return words[:MAX_REASON].encode(errors="replace").decode()
