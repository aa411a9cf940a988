#!/bin/sh
# Writes a folder whose run.sh tests and measures tensorferry on a host that has
# the NVIDIA driver, and a Python with torch, NumPy, safetensors and pytest.
set -eu
cd "$(dirname "$0")/.."
out=${1:?usage: build-gpu-check.sh DIR}
limit_kib=$((60 * 1024))

scripts/bundle-program.sh "$out"
for folder in python bench native examples; do
	rm -rf "${out:?}/$folder"
	mkdir "$out/$folder"
done
go test -c -ldflags='-s -w' -o "$out/bin/gpu.test" ./cuda/gpu
go test -c -ldflags='-s -w' -o "$out/bin/worker.test" ./worker
gzip -1 "$out"/bin/*.test
install -m 755 scripts/gpu-check.sh "$out/run.sh"
tar -c --exclude=__pycache__ python/pyproject.toml python/src/tensorferry python/tests/conftest.py \
	python/tests/gpu bench/gpu_torch.py native/fake/delayed_fill.ptx examples/speech | tar -x -C "$out"
strip "$out/python/src/tensorferry/_native.abi3.so"

size=$(du -sk --apparent-size "$out" | cut -f1)
if [ "$size" -ge "$limit_kib" ]; then
	echo "$out takes $size KiB; the limit is $limit_kib" >&2
	exit 1
fi
echo "$out/run.sh is ready ($((size / 1024)) MiB)"
