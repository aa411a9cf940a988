#!/usr/bin/env bash
# Runs every fuzz target, or those that match a pattern, one after another.
#
#   scripts/fuzz.sh TIME [PATTERN]      as in: scripts/fuzz.sh 5m 'Client|Peer'
#
# TIME is for each target, and FUZZ_PARALLEL (1) is how many processes it gets.
# The targets of the Python client's module, which need `make build`, run under AddressSanitizer.
# Go writes an input that fails under the package's testdata/fuzz. Commit it with
# the fix: `go test` replays it from then on.
set -euo pipefail
cd "$(dirname "$0")/.."

duration=${1:?usage: scripts/fuzz.sh TIME [PATTERN]}
targets=$(git grep --untracked -o '^func Fuzz[A-Za-z0-9]*' -- '*_test.go' | sed 's|/[^/]*:func | |')
targets+=$'\n'$(grep -oP '^def \Ktest_\w+' python/tests/test_fuzz.py | sed 's/^/python /')
targets=$(grep -E -- "${2:-.}" <<<"$targets") || {
	echo "no fuzz target matches ${2:-}" >&2
	exit 2
}

fuzz() { # PACKAGE TARGET
	if [ "$1" = python ]; then
		TENSORFERRY_FUZZ_SECONDS=$(($(sed 's/h/*3600+/; s/m/*60+/; s/s/+/; s/$/0/' <<<"$duration"))) \
			scripts/test-module.sh -q -rP -o faulthandler_timeout=0 "tests/test_fuzz.py::$2"
	else
		# By default Go may spend a minute on shrinking each input that finds new code.
		go test "./$1" -run '^$' -fuzz "^$2\$" -fuzztime "$duration" -fuzzminimizetime 20x \
			-parallel "${FUZZ_PARALLEL:-1}" -timeout 0
	fi
}

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
while read -r package target; do
	if fuzz "$package" "$target" >"$log" 2>&1 </dev/null; then
		echo "ok   $package $target: $(grep -E 'execs:|rounds$' "$log" | tail -n 1 | sed 's/^fuzz: //')"
	else
		echo "FAIL $package $target"
		cat "$log"
		status=1
	fi
done <<<"$targets"
exit "$status"
