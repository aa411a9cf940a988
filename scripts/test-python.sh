#!/bin/sh
# Runs the Python tests, with any arguments for pytest, from the python folder.
# With --prepare, it only gets what they need. The interpreter is find-python.sh's.
# With no arguments, it runs them in several processes if it has pytest-xdist.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$root/scripts/find-python.sh" numpy pytest)
xdist=$root/.cache/xdist

has_xdist() { "$python" -c 'import xdist' 2>/dev/null; }
if [ -d "$xdist" ] && ! has_xdist; then
	export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$xdist"
fi

if [ "${1:-}" = --prepare ]; then
	mkdir -p "$root/.cache"
	has_xdist ||
		"$python" -m pip install --disable-pip-version-check --retries 1 --timeout 10 --no-deps --target "$xdist" \
			pytest-xdist execnet >"$xdist.log" 2>&1 ||
		echo "pytest-xdist could not be installed (see $xdist.log), so the Python tests will run one at a time" >&2
	exit 0
fi

# The tests often wait, so one process more than there are cores keeps these busy.
if [ $# -eq 0 ] && has_xdist; then
	set -- -n $(($(nproc) + 1)) --maxprocesses 8
fi
# The tests start hundreds of interpreters, each of which would compile the package again.
unset PYTHONDONTWRITEBYTECODE

# A path from the caller must survive the change of folder.
case ${TENSORFERRY_BIN:-/} in /*) ;; *) export TENSORFERRY_BIN="$PWD/$TENSORFERRY_BIN" ;; esac
cd "$root/python"
exec "$python" -m pytest "$@"
