#!/bin/sh
# Makes the environment in which `make test-engines` runs real inference engines on the CPU, in the
# folder given or else in .cache/tools/engines, and prints its interpreter. It needs micromamba.
set -eu
env=${1:-$(cd "$(dirname "$0")/.." && pwd)/.cache/tools/engines}
python=$env/bin/python
recipe=$(cksum <"$0")

install() { "$env/bin/uv" pip install -q --native-tls --python "$python" "$@" >&2; }

# Prints what an installed package requires, less its extras and the packages that match a pattern.
requirements() { # PACKAGE PATTERN
	"$python" -c 'import sys, importlib.metadata as m; print(*m.requires(sys.argv[1]), sep="\n")' "$1" |
		grep -vE "extra ==|^($2)"
}

if [ "$(cat "$env/recipe" 2>/dev/null)" != "$recipe" ]; then
	[ -x "$python" ] ||
		micromamba create -y -q -p "$env" -c conda-forge python=3.13 pytorch-cpu=2.14.1 numpy pytest uv >&2

	# vLLM's wheel is built for CUDA, so it goes in without the dependencies that only a GPU needs.
	install --no-deps vllm==0.36.0 xgrammar==0.2.9 compressed-tensors==0.20.1
	gpu='torch|numba|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming'
	requirements vllm "$gpu|xgrammar|compressed-tensors" | install -r - loguru transformers==5.27.1

	echo "$recipe" >"$env/recipe"
fi

# The tests have no network, so their model is fetched now.
model=HuggingFaceTB/SmolLM2-135M-Instruct
fetch() { "$env/bin/hf" download -q "$model" config.json generation_config.json model.safetensors \
	tokenizer.json tokenizer_config.json >/dev/null; }
HF_HUB_OFFLINE=1 fetch 2>/dev/null || fetch
echo "$python"
