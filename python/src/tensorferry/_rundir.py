"""The runtime directory, where the workers of this host keep their sockets."""

from __future__ import annotations

import os
import socket
import stat
import struct
import unicodedata

from . import _fork, _wire
from ._errors import Error, InvalidError, Timeout, UnreachableError
from ._link import Link

_SUFFIX = ".sock"


def locate(path: str | os.PathLike[str] | None) -> str:
    """Returns the directory, private to this user, making it if need be."""
    chosen = os.fspath(path) if path else os.environ.get("TENSORFERRY_DIR")
    if not chosen and os.environ.get("XDG_RUNTIME_DIR"):
        chosen = os.path.join(os.environ["XDG_RUNTIME_DIR"], "tensorferry")
    try:
        if chosen:
            return _secure(os.path.abspath(chosen), chosen=True)
        return _secure(os.path.join(os.environ.get("TMPDIR") or "/tmp", _user_folder()), chosen=False)
    except OSError as error:
        raise Error(f"runtime directory: {error}") from error


def _user_folder() -> str:
    return f"tensorferry-{os.geteuid()}"


def _secure(path: str, chosen: bool) -> str:
    os.makedirs(path, 0o700, exist_ok=True)
    # A link in the temporary directory could be anyone's.
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if chosen else os.O_NOFOLLOW))
    try:
        # Look inside first: whoever takes an empty directory makes it private and only then fills it.
        with os.scandir(fd) as entries:
            empty = next(entries, None) is None
        info, user = os.fstat(fd), os.geteuid()
        volume = info.st_uid == 0 and (user != 0 or info.st_mode & 0o022)
        in_use = info.st_uid == user and not empty and info.st_mode & 0o077
        if chosen and (volume or in_use):
            return _secure(os.path.join(path, _user_folder()), chosen=False)
        if info.st_uid != user:
            raise PermissionError(
                f"{path} belongs to user {info.st_uid}, not to user {user}; "
                "set TENSORFERRY_DIR to a folder of your own"
            )
        if stat.S_IMODE(info.st_mode) != 0o700:
            os.fchmod(fd, 0o700)
        return path
    finally:
        os.close(fd)


def workers(directory: str) -> list[str]:
    """Lists the workers that have a socket, alive or not."""
    try:
        return sorted(name.removesuffix(_SUFFIX) for name in os.listdir(directory) if name.endswith(_SUFFIX))
    except FileNotFoundError:
        return []


def check_name(worker: object) -> str:
    if not (
        isinstance(worker, str)
        and worker[:1].isalnum()
        and all(c.isalnum() or c in "._-" or unicodedata.category(c)[0] == "M" for c in worker)
        and len(worker.encode()) <= _wire.MAX_WORKER_NAME
    ):
        raise InvalidError(
            f"worker name {worker!r} must start with a letter or digit, "
            f"hold only those, '.', '_' and '-', and take at most {_wire.MAX_WORKER_NAME} bytes"
        )
    return worker


def dial(directory: str, worker: str) -> Link:
    with _fork.lock:
        link = Link(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    try:
        fd = os.open(directory, os.O_PATH)
        try:
            path = os.path.join(directory, worker + _SUFFIX)
            link.socket.connect(
                path if len(os.fsencode(path)) < 108 else f"/proc/self/fd/{fd}/{worker}{_SUFFIX}"
            )
        finally:
            os.close(fd)
        _, user, _ = struct.unpack("iII", link.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise PermissionError(f"it runs as user {user}, and this process as user {os.geteuid()}")
        return link
    except OSError as error:
        link.close()
        if isinstance(error, BlockingIOError):
            raise Timeout(f"worker {worker!r} accepts no more connections") from None
        if not isinstance(error, (FileNotFoundError, ConnectionRefusedError)):
            raise Error(f"connect to worker {worker!r}: {error}") from error
    others = ", ".join(name for name in workers(directory) if name != worker)
    raise UnreachableError(
        f"no worker {worker!r} is running in {directory}" + (others and f" (it has {others})")
    )
