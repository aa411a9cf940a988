#!/bin/sh
# Runs the Python tests, with any arguments for pytest, from the python folder.
# With --prepare, it only gets what they need. The interpreter is find-python.sh's.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$root/scripts/find-python.sh" numpy pytest)
[ "${1:-}" != --prepare ] || exit 0

# A path from the caller must survive the change of folder.
case ${TENSORFERRY_BIN:-/} in /*) ;; *) export TENSORFERRY_BIN="$PWD/$TENSORFERRY_BIN" ;; esac
cd "$root/python"
exec "$python" -m pytest "$@"
