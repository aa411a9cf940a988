#!/bin/sh
# Tests the integrations with transformers, SGLang and vLLM-Omni, or those named: transformers, sglang, vllm_omni.
# The interpreter is $PYTHON if that has torch and transformers, and otherwise install-engines.sh's. The engines'
# packages go into .cache/adapters, and their code runs in a network namespace that has only loopback.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
requirements=$root/scripts/adapters-requirements.txt
work=$root/.cache/adapters

has() { "$PYTHON" -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@"; }
if [ -z "${PYTHON:-}" ] || ! has pip pytest torch transformers; then
	PYTHON=$("$root/scripts/install-engines.sh" ${ENGINES:+"$ENGINES"})
fi

recipe="$("$PYTHON" -V) $(cksum <"$requirements")"
if [ "$(cat "$work/recipe" 2>/dev/null)" != "$recipe" ]; then
	rm -rf "$work"
	"$PYTHON" -m pip install -q --disable-pip-version-check --root-user-action ignore \
		--no-deps --no-compile --only-binary :all: --target "$work/site" -r "$requirements"
	echo "$recipe" >"$work/recipe"
fi
HF_HUB_DISABLE_PROGRESS_BARS=1 "$PYTHON" -c 'from huggingface_hub import snapshot_download
snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])'

export PYTHON PYTHONPATH="$work/site" TENSORFERRY_TEST_ADAPTERS=1
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
isolate="unshare --net"
[ "$(id -u)" = 0 ] || isolate="$isolate --user --map-root-user"
[ $# -gt 0 ] || set -- vllm_omni transformers sglang

# Each engine has a process of its own, because the engines patch torch and transformers.
pids=
for engine; do
	$isolate sh -c 'ip link set lo up && exec "$@"' sh "$root/scripts/test-python.sh" -q --disable-warnings \
		"tests/engines/adapters/test_$engine.py" >"$work/$engine.log" 2>&1 &
	pids="$pids $!"
done
status=0
for pid in $pids; do
	wait "$pid" || status=1
done
for engine; do
	echo "$engine:"
	cat "$work/$engine.log"
done
exit $status
