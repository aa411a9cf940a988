#!/bin/sh
# Writes a folder whose run.sh tests and measures tensorferry on a host that has
# nothing but the NVIDIA driver. Python and torch are used if it has them.
set -eu
cd "$(dirname "$0")/.."
out=${1:?usage: build-gpu-check.sh DIR}
limit_kib=$((48 * 1024))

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

size=$(du -sk --apparent-size "$out" | cut -f1)
if [ "$size" -ge "$limit_kib" ]; then
	echo "$out takes $size KiB; the limit is $limit_kib" >&2
	exit 1
fi
echo "$out/run.sh is ready ($((size / 1024)) MiB)"
