#!/usr/bin/env bash
# Tests and measures tensorferry on this host's first GPU, within 8 minutes. It
# goes on after a failure and prints a table last. Logs go to $OUT, or else to a
# new temporary folder.
set -u
here=$(cd "$(dirname "$0")" && pwd)
out=${OUT:-$(mktemp -d)}
mkdir -p "$out"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TENSORFERRY_TEST_GPU=1 TENSORFERRY_DIR=$work/run PATH=$here/bin:$PATH

budget=460
table=
failed=0

# step NAME SECONDS COMMAND... runs a command for that long, or for what is left.
step() {
	local name=$1 limit=$2 start=$SECONDS result=ok
	shift 2
	((limit > budget - SECONDS)) && limit=$((budget - SECONDS))
	echo "== $name" | tee -a "$out/gpu-check.log"
	if ((limit <= 0)); then
		result="FAILED (no time left)"
	else
		timeout -k 2 "$limit" "$@" >"$work/$name" 2>&1 || result="FAILED (exit $?)"
		cat "$work/$name" >>"$out/gpu-check.log"
	fi
	if [ "$result" != ok ]; then
		failed=1
		grep -vE '^ *(=== |--- (PASS|SKIP))' "$work/$name" | tail -n 25
	fi
	local passed
	passed=$(grep -c '^--- PASS' "$work/$name") && result="$result, $passed passed"
	table+=$(printf '%-14s %4ds  %s' "$name" $((SECONDS - start)) "$result")$'\n'
}

command -v nvidia-smi >/dev/null && timeout 10 nvidia-smi >>"$out/gpu-check.log" 2>&1
step device-tests 90 gpu.test -test.v
step worker-tests 90 worker.test -test.v
step demo 40 tensorferry demo --device cuda:0
step bench 150 tensorferry bench --device cuda:0

echo
cat "$work/bench"
printf '\n%s\nThe full log is %s\n' "$table" "$out/gpu-check.log"
exit $failed
