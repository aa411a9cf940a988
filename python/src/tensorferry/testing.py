"""CPU workers for tests.

    with tensorferry.testing.workers("a", "b") as pool:
        with pool.connect("a") as a:
            a.send("b/inbox", {"x": x})

They run the program in $TENSORFERRY_BIN, or else the package's own, or else the one on the PATH.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence

from . import _program
from ._client import Client
from ._connect import connect
from ._errors import Error, Timeout, UnavailableError, UnreachableError

__all__ = ["Workers", "workers"]

_START_TIMEOUT = 60.0

_lifelines: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [lifeline.close() for lifeline in _lifelines])  # type: ignore[func-returns-value]


class Workers:
    """Worker processes in a runtime directory of their own."""

    def __init__(self, directory: str, program: str, flags: Sequence[str], env: Mapping[str, str]) -> None:
        #: The runtime directory.
        self.dir = directory
        self._program, self._flags, self._env = program, flags, {**env, "TENSORFERRY_DIR": directory}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # Their standard input, which ends with this process, however that ends and whatever it forked.
        self._input, self._lifeline = map(io.FileIO, os.pipe(), "rw")
        _lifelines.add(self._lifeline)

    def start(self, name: str, *flags: str) -> None:
        """Starts a worker, or starts it again, with more flags, and waits until it serves."""
        if name in self._processes:
            raise Error(f"worker {name!r} is running already")
        command = [self._program, "worker", "--name", name, "--until-eof", *self._flags, *flags]
        with open(self._log_path(name), "ab") as log:
            process = subprocess.Popen(
                command,
                stdin=self._input,
                stdout=log,
                stderr=log,
                env={**os.environ, **self._env},
                start_new_session=True,
            )
        self._processes[name] = process
        deadline = time.monotonic() + _START_TIMEOUT
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(UnreachableError, UnavailableError, Timeout):
                connect(name, dir=self.dir, wait=0.05).close()
                return
        self.kill(name)
        raise Error(f"worker {name!r} did not start: {self.log(name)}")

    def connect(self, name: str) -> Client:
        return connect(name, dir=self.dir)

    def pid(self, name: str) -> int:
        return self._processes[name].pid

    def log(self, name: str) -> str:
        """Returns what a worker has printed."""
        with open(self._log_path(name), errors="replace") as log:
            return log.read()

    def kill(self, name: str, how: signal.Signals = signal.SIGKILL) -> None:
        """Ends a worker, by default as a crash would, and waits for that."""
        with self._processes.pop(name) as process:
            process.send_signal(how)

    def _close(self) -> None:
        for name in list(self._processes):
            self.kill(name)
        self._input.close()
        self._lifeline.close()
        shutil.rmtree(self.dir, ignore_errors=True)

    def _log_path(self, name: str) -> str:
        return os.path.join(self.dir, f"{name}.log")


@contextlib.contextmanager
def workers(
    *names: str, arena: str | int = "256MiB", flags: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> Iterator[Workers]:
    """Runs the named workers in CPU mode, with more flags and environment variables if given.

    Meanwhile TENSORFERRY_DIR points at them, for this process and its children.
    """
    program = _program.find()
    flags = ["--device", "cpu", "--arena", str(arena), "--segment", "32MiB", *flags]
    before = os.environ.get("TENSORFERRY_DIR")
    pool, owner = Workers(tempfile.mkdtemp(prefix="tensorferry-"), program, flags, env or {}), os.getpid()
    try:
        os.environ["TENSORFERRY_DIR"] = pool.dir
        for name in names:
            pool.start(name)
        yield pool
    finally:
        if os.getpid() == owner:  # a forked child that exits leaves them to its parent
            pool._close()
        if before is None:
            os.environ.pop("TENSORFERRY_DIR", None)
        else:
            os.environ["TENSORFERRY_DIR"] = before
