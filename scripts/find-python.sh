#!/bin/sh
# Prints the path of a Python, 3.11 or later, that has the named packages. That is
# $PYTHON if it is set. If no other has them, it gets them: by pip into .cache/venv,
# or else from Debian. Each package must have one name for import, pip and Debian.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.cache/venv
packages=$*

# It asks the interpreter for its path, since a shim may choose by the working folder.
path_if_ready() {
	"$1" -c '
import importlib, sys
assert sys.version_info >= (3, 11)
for name in sys.argv[1].split():
    importlib.import_module(name)
print(sys.executable)' "$packages" 2>/dev/null
}

search() { path_if_ready python3 || path_if_ready "$venv/bin/python" || path_if_ready /usr/bin/python3; }

by_pip() {
	echo "Installing $packages into $venv" >&2
	mkdir -p "$root/.cache"
	{
		{ [ -x "$venv/bin/pip" ] || python3 -m venv --clear "$venv"; } &&
			"$venv/bin/python" -m pip install --disable-pip-version-check --retries 1 --timeout 10 "$@"
	} >"$venv.log" 2>&1
}

if [ -n "${PYTHON:-}" ]; then
	path_if_ready "$PYTHON" && exit
	echo "PYTHON is $PYTHON, which is not Python 3.11 or later with these packages: $packages" >&2
	exit 1
fi
search && exit
by_pip "$@" && search && exit
echo "That did not work (see $venv.log); turning to Debian's packages" >&2
# shellcheck disable=SC2046
"$root/scripts/install-deps.sh" $(printf 'python3-%s ' "$@")
search && exit
echo "Set PYTHON to a Python 3.11 or later with these packages: $packages" >&2
exit 1
