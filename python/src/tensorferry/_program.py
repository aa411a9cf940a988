"""Finds the tensorferry program."""

import os
import shutil

from ._errors import Error

# An installed package has the program here. A package that is imported from a checkout may have none.
_BUNDLED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_bundle", "bin", "tensorferry")


def find() -> str:
    """Returns the absolute path of $TENSORFERRY_BIN, or else of the package's program, or else of the PATH's."""
    chosen = os.environ.get("TENSORFERRY_BIN")
    if chosen:
        if not _is_executable(chosen):
            raise Error(f"TENSORFERRY_BIN is {chosen!r}, which is not an executable file")
        return os.path.abspath(chosen)
    if _is_executable(_BUNDLED):
        return _BUNDLED
    on_path = shutil.which("tensorferry")
    if on_path is None:
        raise Error(
            "the tensorferry program is neither in this package nor on the PATH: install the package with pip, "
            "or run `make build` in a checkout and set TENSORFERRY_BIN to its bin/tensorferry"
        )
    return os.path.abspath(on_path)


def _is_executable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
