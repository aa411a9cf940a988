#!/bin/sh
# Compiles the Python client's module, if a source has changed.
#
#   build-module.sh                 into python/src, where the package is then importable
#   build-module.sh FILE FLAG...    into FILE, with more flags for the compiler
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/python/src/tensorferry/_native.abi3.so}
[ $# -eq 0 ] || shift
if [ -f "$out" ] && [ -z "$(find "$root/python/native" "$root/native" "$0" -type f ! -name '*.go' -newer "$out")" ]; then
	exit
fi

# The module uses the stable ABI, so the headers of any Python from 3.11 on will do.
headers() {
	"$1" -c '
import os, sys, sysconfig
folder = sysconfig.get_path("include")
assert sys.version_info >= (3, 11) and os.path.exists(folder + "/Python.h")
print(folder)' 2>/dev/null
}
include=$(headers "${PYTHON:-python3}" || headers /usr/bin/python3 ||
	{ "$root/scripts/install-deps.sh" python3-dev && headers /usr/bin/python3; }) || {
	echo "Set PYTHON to a Python 3.11 or later that has its headers" >&2
	exit 1
}

mkdir -p "$(dirname "$out")"
# shellcheck disable=SC2046
${CC:-cc} -shared -fPIC -pthread -g -Wall -Wextra -Wno-unused-parameter $(cat "$root/python/native/flags.txt") "$@" \
	-isystem "$include" -I "$root/native" -o "$out.new" \
	"$root"/python/native/*.c "$root/native/driver.c" "$root/native/batch.c" -ldl -lm
mv "$out.new" "$out"
