"""The runtime directory, where the workers of this host keep their sockets."""

from __future__ import annotations

import contextlib
import os
import stat
import unicodedata
from collections.abc import Iterator

from .._errors import Error, InvalidError
from .._protocol import frames

_MAX_SOCKET_PATH = 107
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
        and len(worker.encode()) <= frames.MAX_WORKER_NAME
    ):
        raise InvalidError(
            f"worker name {worker!r} must start with a letter or digit, "
            f"hold only those, '.', '_' and '-', and take at most {frames.MAX_WORKER_NAME} bytes"
        )
    return worker


@contextlib.contextmanager
def socket_path(directory: str, worker: str) -> Iterator[bytes]:
    """Lends a path of a worker's socket that is short enough to connect to."""
    fd = os.open(directory, os.O_PATH)
    try:
        path = os.fsencode(os.path.join(directory, worker + _SUFFIX))
        yield path if len(path) <= _MAX_SOCKET_PATH else os.fsencode(f"/proc/self/fd/{fd}/{worker}{_SUFFIX}")
    finally:
        os.close(fd)
