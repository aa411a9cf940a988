#!/bin/sh
# Tests the integrations with transformers, SGLang and vLLM-Omni, or those named: transformers, sglang, vllm_omni.
# The interpreter is find-python.sh's, and must have torch 2.13 and transformers 5. The engines' packages go into
# .cache/adapters, and their code runs in a network namespace that has only loopback.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHON=$("$root/scripts/find-python.sh" numpy pytest)
requirements=$root/scripts/adapters-requirements.txt
work=$root/.cache/adapters

if ! "$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["torch", "transformers"])))'; then
	echo "$PYTHON lacks torch or transformers: set PYTHON to an interpreter that has both" >&2
	exit 1
fi
if ! cmp -s "$requirements" "$work/installed.txt"; then
	rm -rf "$work"
	"$PYTHON" -m pip install -q --disable-pip-version-check --root-user-action ignore \
		--no-deps --no-compile --only-binary :all: --target "$work/site" -r "$requirements"
	cp "$requirements" "$work/installed.txt"
fi
"$PYTHON" -c 'import huggingface_hub as hub, huggingface_hub.utils as utils; utils.disable_progress_bars()
hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])'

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
