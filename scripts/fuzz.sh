#!/usr/bin/env bash
# Runs every fuzz target, or those that match a pattern, one after another.
#
#   scripts/fuzz.sh TIME [PATTERN]      as in: scripts/fuzz.sh 5m 'Client|Peer'
#
# TIME is for each target, and FUZZ_PARALLEL (1) is how many processes it gets.
# Go writes an input that fails under the package's testdata/fuzz. Commit it with
# the fix: `go test` replays it from then on.
set -euo pipefail
cd "$(dirname "$0")/.."

duration=${1:?usage: scripts/fuzz.sh TIME [PATTERN]}
targets=$(git grep --untracked -o '^func Fuzz[A-Za-z0-9]*' -- '*_test.go' | sed 's|/[^/]*:func | |' | grep -E -- "${2:-.}") || {
	echo "no fuzz target matches ${2:-}" >&2
	exit 2
}

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
while read -r package target; do
	# By default Go may spend a minute on shrinking each input that finds new code.
	if go test "./$package" -run '^$' -fuzz "^$target\$" -fuzztime "$duration" -fuzzminimizetime 20x \
		-parallel "${FUZZ_PARALLEL:-1}" -timeout 0 >"$log" 2>&1 </dev/null; then
		echo "ok   $package $target: $(grep 'execs:' "$log" | tail -n 1 | sed 's/^fuzz: //')"
	else
		echo "FAIL $package $target"
		cat "$log"
		status=1
	fi
done <<<"$targets"
exit "$status"
