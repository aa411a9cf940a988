#!/usr/bin/env bash
# Tests and measures tensorferry on this host's first GPU, within 8 minutes. It goes
# on after a failure and prints a table last. A part that could not run is a failure.
# Logs go to $OUT, or else to a new temporary folder. $PYTHON names the interpreter,
# by default python3. With arguments, only the parts of those names run, and each
# has three times as long.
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
log=$out/gpu-check.log
chosen=" $* "
names=' '
table=
failed=0

# part NAME SECONDS NEEDS COMMAND... runs a command for that long at most. NEEDS, unless
# it is empty, says what the host lacks for it.
part() {
	local name=$1 limit=$2 needs=$3 start=$SECONDS result=ok passed
	shift 3
	names+="$name "
	[ "$chosen" = "  " ] || limit=$((3 * limit))
	if [ "$chosen" != "  " ] && [[ $chosen != *" $name "* ]]; then
		result="not chosen"
	elif [ -n "$needs" ]; then
		result="FAILED (did not run: $needs)"
	else
		echo "== $name" | tee -a "$log"
		timeout -k 1 "$limit" "$@" >"$work/$name" 2>&1 || result="FAILED (exit $?)"
		cat "$work/$name" >>"$log"
		passed=$(grep -c '^--- PASS' "$work/$name") || passed=$(tail -n 1 "$work/$name" | grep -oP '\d+(?= passed)')
		if [[ $name = *-tests && $result = ok ]]; then
			[ -n "$passed" ] || result="FAILED (no test ran)"
			! tail -n 1 "$work/$name" | grep -q ' skipped' || result="FAILED (tests were skipped)"
		fi
		[ "$result" = ok ] || grep -vE '^ *(=== |--- (PASS|SKIP))' "$work/$name" | tail -n 25
		result+=${passed:+, $passed passed}
	fi
	[[ $result != FAILED* ]] || failed=1
	table+=$(printf '%-16s %4ds  %s' "$name" $((SECONDS - start)) "$result")$'\n'
}

for test in gpu.test worker.test; do
	gzip -dc "$here/bin/$test.gz" >"$work/$test" && chmod +x "$work/$test"
done
command -v nvidia-smi >/dev/null && timeout 5 nvidia-smi >>"$log" 2>&1
python_can() { timeout -k 1 "$1" "$python" -c "$2" >>"$log" 2>&1; }
no_python= no_torch= no_files=
python_can 5 'import pytest, tensorferry' || no_python="$python is not Python 3.11 or later with NumPy and pytest"
python_can 25 'import sys, torch; sys.exit(not torch.cuda.is_available())' || no_torch="$python has no torch that sees a GPU"
python_can 5 'import safetensors' || no_files="$python has no safetensors"
no_torch=${no_python:-$no_torch}
tests=$here/python/tests/gpu
pytest=("$python" -m pytest -q -p no:cacheprovider)
decode=(tensorferry bench --device cuda:0 --quick --workload decode)

# What users run comes first. The limits, with those above, add up to 460 s.
part torch-tests 70 "$no_torch" "${pytest[@]}" "$tests/test_torch_cuda.py"
part torch-bench 50 "$no_torch" "$python" "$here/bench/gpu_torch.py"
part python-tests 140 "$no_python" "${pytest[@]}" -m 'not fake' "$tests"/test_device_*.py
part speech 25 "${no_torch:-$no_files}" env PATH="$(dirname "$(command -v "$python")"):$PATH" \
	"$python" "$here/examples/speech/speech.py" --check
part device-tests 25 "" "$work/gpu.test" -test.v
part worker-tests 25 "" "$work/worker.test" -test.v
part demo 10 "" tensorferry demo --device cuda:0
part bench 35 "" tensorferry bench --device cuda:0 --quick
part bench-hint 10 "" "${decode[@]}" --copy-path batch
part bench-no-hint 10 "" env TENSORFERRY_COPY_OVERLAP=0 "${decode[@]}" --copy-path batch
part bench-kernel 10 "" "${decode[@]}" --copy-path kernel
part bench-packed 10 "" "${decode[@]}" --copy-path packed

for name in $names; do
	[[ $name != *bench* || ! -f $work/$name ]] || { printf '\n== %s\n' "$name" && cat "$work/$name"; }
done
for name in $chosen; do
	[[ $names = *" $name "* ]] || { table+="$name is no part of the check"$'\n' && failed=1; }
done
printf '\n%s\nThe full log is %s\n' "$table" "$log"
exit $failed
