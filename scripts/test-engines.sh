#!/bin/sh
# Runs the tests that need real inference engines, with any arguments for pytest. With --run, it runs
# a Python program instead. $ENGINES names the folder of their environment.
# Engines look for their own address by opening sockets to public ones, so they get only loopback.
# They also get their own /dev/shm, where a killed engine leaves files.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHON=$("$root/scripts/install-engines.sh" ${ENGINES:+"$ENGINES"})
export PYTHON HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export PYTHONPATH="$root/python/src:$root/python/tests/engines${PYTHONPATH:+:$PYTHONPATH}"
export TENSORFERRY_BIN="${TENSORFERRY_BIN:-$root/bin/tensorferry}"
unset PYTHONDONTWRITEBYTECODE

if [ "${1:-}" = --run ]; then
	shift
	set -- "$PYTHON" "$@"
else
	[ $# -gt 0 ] || set -- tests/engines
	set -- "$root/scripts/test-python.sh" "$@"
fi
[ "$(id -u)" = 0 ] || user=--map-root-user
exec unshare ${user:-} --net --mount sh -c 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh "$@"
