#!/bin/sh
# Installs the UCX that the tests and benchmarks use, with micromamba, and prints its folder.
set -eu
prefix=$(cd "$(dirname "$0")/.." && pwd)/.cache/tools/ucx
[ -e "$prefix/lib/libucp.so.0" ] || micromamba create -y -q -p "$prefix" -c conda-forge ucx=1.22.0 >&2
echo "$prefix"
