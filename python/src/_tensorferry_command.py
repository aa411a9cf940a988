"""The `tensorferry` command that pip installs, which replaces itself with the package's program.

It is outside the package because importing the package, and with it NumPy, would slow every command.
"""

import os
import signal
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "tensorferry", "_bundle", "bin", "tensorferry")
    # Python ignores these two signals, and the program and its children would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # An interrupt that Python has caught but not yet raised would be lost in the exec.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"tensorferry: cannot run {program}: {error.strerror}; install the package again")
