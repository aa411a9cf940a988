#!/bin/sh
# Installs the NIXL and Mooncake that bench/hosts.py measures, and prints their folder.
# Their dependencies are left out: NIXL's would bring a CUDA torch, and the benchmark needs only NumPy.
set -eu
python=${PYTHON:-python3}
nixl=1.5.2
mooncake=0.3.13.post1
tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
folder=$(cd "$(dirname "$0")/.." && pwd)/.cache/tools/nixl-$nixl-mooncake-$mooncake-$tag
[ -d "$folder/nixl_cu12" ] && [ -d "$folder/mooncake" ] ||
	"$python" -m pip install -q --upgrade --no-deps --only-binary :all: --target "$folder" \
		"nixl-cu12==$nixl" "mooncake-transfer-engine-non-cuda==$mooncake" >&2
echo "$folder"
