"""A runtime directory in which clients start their own workers."""

import contextlib
import fcntl
import os
import signal
from pathlib import Path


class Home:
    def __init__(self, folder):
        self.dir = folder / "run"
        self._settings = folder / "config/tensorferry/default.yaml"
        self._settings.parent.mkdir(parents=True)

    def configure(self, text):
        self._settings.write_text(text)

    def pid(self, worker="default"):
        """Returns the id of the process that has the worker's name, or None."""
        with contextlib.suppress(FileNotFoundError), open(self.dir / f"{worker}.lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read() or 0) or None
        return None

    def log(self, worker="default"):
        return (self.dir / f"{worker}.log").read_text()


@contextlib.contextmanager
def home_in(folder, monkeypatch):
    home = Home(folder)
    monkeypatch.setenv("TENSORFERRY_DIR", str(home.dir))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.delenv("TENSORFERRY_WORKER", raising=False)
    try:
        yield home
    finally:
        for lock in home.dir.glob("*.lock"):
            if pid := home.pid(lock.stem):
                os.kill(pid, signal.SIGKILL)


def has_ended(pid):
    """A zombie has no memory, and an orphan's is not ours to reap."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def environment_of(pid):
    return dict(entry.split("=", 1) for entry in Path(f"/proc/{pid}/environ").read_text().split("\0")[:-1])
