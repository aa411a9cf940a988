#!/bin/sh
# Compiles our declarations of UCX against the headers in each folder given. A wrong signature, layout or constant fails.
set -eu

if [ $# -eq 0 ]; then
	echo "usage: $0 INCLUDE_DIR..." >&2
	exit 2
fi
ucx=$(dirname "$0")/../internal/transport/ucx

for dir in "$@"; do
	${CC:-cc} -fsyntax-only -Wall -Wextra -Werror -isystem "$dir" "$ucx/abicheck/check.c" "$ucx/ucx.c"
	echo "ok: our declarations match the UCX in $dir"
done
