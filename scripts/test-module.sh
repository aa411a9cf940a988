#!/bin/sh
# Runs the tests of the Python client's compiled module under AddressSanitizer and
# UndefinedBehaviorSanitizer. Arguments for pytest replace the list of tests.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$root/scripts/find-python.sh" numpy pytest)
site=$root/.cache/sanitized
PYTHON=$python "$root/scripts/build-module.sh" "$site/_native.abi3.so" \
	-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
rm -rf "$site/tensorferry"
cp -r "$root/python/src/tensorferry" "$site"
cp "$site/_native.abi3.so" "$site/tensorferry"

# The worker runs without the sanitizer.
mkdir -p "$site/bin"
printf '#!/bin/sh\nunset LD_PRELOAD\nexec "%s" "$@"\n' "$(realpath "${TENSORFERRY_BIN:-$root/bin/tensorferry}")" >"$site/bin/tensorferry"
chmod +x "$site/bin/tensorferry"

# The sanitizer must find the C++ runtime as it starts, or torch could not throw.
runtime=$("$python" -c 'import sys; print(sys.base_prefix)')/lib/libstdc++.so.6
[ -f "$runtime" ] || runtime=$(${CC:-cc} -print-file-name=libstdc++.so.6)

cd "$root/python"
[ $# -gt 0 ] || set -- tests/test_asyncio.py tests/test_bad_input.py tests/test_dtypes.py tests/test_events.py \
	tests/test_fuzz.py tests/test_golden.py tests/test_graphs.py tests/test_items.py tests/test_jobs.py \
	tests/test_process.py tests/test_progress.py tests/test_recv.py tests/test_rings.py tests/test_send.py \
	tests/test_torch.py tests/test_workers.py tests/gpu/test_device_*.py \
	-k 'not test_the_page_runs' # a runner that the worker starts would lack the sanitizer's runtime
# Python frees little as it exits, so leaks are for tests/test_leaks.py to find.
LD_PRELOAD="$(${CC:-cc} -print-file-name=libasan.so) $runtime" PYTHONMALLOC=malloc TENSORFERRY_BIN=$site/bin/tensorferry \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTEST_ADDOPTS="-o pythonpath=$site ${PYTEST_ADDOPTS:-}" \
	exec "$python" -m pytest --capture=sys "$@"
