#!/usr/bin/env bash
# Tests and measures tensorferry on this host's first GPU, within 8 minutes. It
# goes on after a failure and prints a table last. Logs go to $OUT, or else to a
# new temporary folder. $PYTHON names the interpreter, by default python3.
set -u
here=$(cd "$(dirname "$0")" && pwd)
out=${OUT:-$(mktemp -d)}
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TENSORFERRY_TEST_GPU=1 TENSORFERRY_DIR=$work/run PATH=$here/bin:$PATH
export TENSORFERRY_BIN=$here/bin/tensorferry PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$here/python/src${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}
for test in gpu.test worker.test; do
	gzip -dc "$here/bin/$test.gz" >"$work/$test" && chmod +x "$work/$test"
done

budget=460
table=
failed=0

row() { table+=$(printf '%-14s %4ds  %s' "$@")$'\n'; }

# step NAME SECONDS COMMAND... runs a command for that long, or for what is left.
step() {
	local name=$1 limit=$2 start=$SECONDS result=ok
	shift 2
	((limit > budget - SECONDS)) && limit=$((budget - SECONDS))
	echo "== $name" | tee -a "$out/gpu-check.log"
	if ((limit <= 0)); then
		result="FAILED (no time left)"
		: >"$work/$name"
	else
		timeout -k 2 "$limit" "$@" >"$work/$name" 2>&1 || result="FAILED (exit $?)"
		cat "$work/$name" >>"$out/gpu-check.log"
	fi
	if [ "$result" != ok ]; then
		failed=1
		grep -vE '^ *(=== |--- (PASS|SKIP))' "$work/$name" | tail -n 25
	fi
	local passed
	if passed=$(grep -c '^--- PASS' "$work/$name"); then
		result="$result, $passed passed"
	elif passed=$(tail -n 1 "$work/$name" | grep -oE '[0-9]+ passed'); then
		result="$result, $passed"
	fi
	row "$name" $((SECONDS - start)) "$result"
}

# unless REASON NAME SECONDS COMMAND... is step, if there is no reason to skip it.
unless() {
	if [ -n "$1" ]; then row "$2" 0 "skipped: $1"; else step "${@:2}"; fi
}

python_can() { timeout -k 2 30 "$python" -c "$1" >>"$out/gpu-check.log" 2>&1; }

command -v nvidia-smi >/dev/null && timeout 10 nvidia-smi >>"$out/gpu-check.log" 2>&1
no_python= no_torch=
python_can 'import sys, msgpack, numpy, pytest; sys.exit(sys.version_info < (3, 10))' ||
	no_python="$python is not Python 3.10 or later with NumPy, msgpack and pytest"
python_can 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
	no_torch="$python has no torch that sees a GPU"
tests=$here/python/tests/gpu
pytest=("$python" -m pytest -q -p no:cacheprovider)

step device-tests 90 "$work/gpu.test" -test.v
step worker-tests 90 "$work/worker.test" -test.v
step demo 40 tensorferry demo --device cuda:0
unless "${no_python:-$no_torch}" torch-tests 90 "${pytest[@]}" "$tests/test_torch_cuda.py"
no_files=
python_can 'import safetensors' || no_files="$python has no safetensors"
unless "${no_python:-${no_torch:-$no_files}}" speech 60 env PATH="$(dirname "$(command -v "$python")"):$PATH" \
	"$python" "$here/examples/speech/speech.py" --check
step bench 150 tensorferry bench --device cuda:0
unless "${no_python:-$no_torch}" torch-bench 100 "$python" "$here/bench/gpu_torch.py"
for path in kernel packed; do
	step "bench-$path" 30 tensorferry bench --device cuda:0 --copy-path "$path" --quick --workload decode
done
unless "$no_python" python-tests 200 "${pytest[@]}" "$tests"/test_device_*.py

for name in bench bench-kernel bench-packed torch-bench; do
	[ ! -f "$work/$name" ] || { echo && cat "$work/$name"; }
done
printf '\n%s\nThe full log is %s\n' "$table" "$out/gpu-check.log"
exit $failed
