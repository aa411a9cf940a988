#!/bin/sh
# Compiles our declarations of the CUDA driver, and the fake driver, against the
# cuda.h (12.8 or later) in each folder given. A wrong signature, layout or
# constant fails.
set -eu

if [ $# -eq 0 ]; then
	echo "usage: $0 INCLUDE_DIR..." >&2
	exit 2
fi
native=$(dirname "$0")/../native

# With __CUDA_API_VERSION_INTERNAL, cuda.h declares each symbol under its exact
# name, instead of mapping plain names to their latest versions.
compile() {
	${CC:-cc} -fsyntax-only -Wall -Wextra -Werror -D_GNU_SOURCE= -D__CUDA_API_VERSION_INTERNAL \
		-isystem "$dir" "$@"
}

for dir in "$@"; do
	if [ ! -f "$dir/cuda.h" ]; then
		echo "$0: there is no cuda.h in $dir" >&2
		exit 1
	fi
	version=$(sed -n 's/^#define CUDA_VERSION \([0-9]*\).*/\1/p' "$dir/cuda.h")
	compile "$native/abicheck/check.c" "$native"/*.c
	compile -include "$dir/cuda.h" -DFAKE_CUDA_VERSION="$version" "$native"/fake/src/*.c
	echo "ok: the driver's declarations and the fake match CUDA_VERSION $version"
done
