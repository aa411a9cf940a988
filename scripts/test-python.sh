#!/bin/sh
# Runs the Python tests, with any arguments for pytest, from the python folder.
# The interpreter is $PYTHON, or else one that has NumPy, msgpack and pytest. If
# there is none, it gets them: by pip into .cache/venv, or else from Debian.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.cache/venv

ready() {
	"$1" -c 'import sys, msgpack, numpy, pytest; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

find_python() {
	for PYTHON in python3 "$venv/bin/python" /usr/bin/python3; do
		if ready "$PYTHON"; then return 0; fi
	done
	return 1
}

make_venv() {
	echo "Installing numpy, msgpack and pytest into $venv" >&2
	python3 -m venv --clear "$venv" >/dev/null 2>&1 &&
		"$venv/bin/python" -m pip install -q --disable-pip-version-check --retries 1 --timeout 10 \
			numpy msgpack pytest setuptools wheel >&2
}

if [ -z "${PYTHON:-}" ] && ! find_python; then
	if ! make_venv; then
		echo "That did not work; turning to Debian's packages" >&2
		rm -rf "$venv"
		"$root/scripts/install-deps.sh" python3-numpy python3-msgpack python3-pytest
	fi
	if ! find_python; then
		echo "The tests need Python 3.10 or later with numpy, msgpack and pytest; set PYTHON to one" >&2
		exit 1
	fi
fi

# Paths from the caller must survive the change of folder.
case $PYTHON in /*) ;; */*) PYTHON=$PWD/$PYTHON ;; esac
case ${TENSORFERRY_BIN:-/} in /*) ;; *) export TENSORFERRY_BIN="$PWD/$TENSORFERRY_BIN" ;; esac
cd "$root/python"
exec "$PYTHON" -m pytest "$@"
