# go-nvml calls functions that NVIDIA's header has deprecated.
export CGO_CFLAGS := -O2 -g -Wno-deprecated-declarations

NVCC ?= nvcc
PYTHON_SOURCE := python/src/tensorferry $(wildcard bench/*.py examples/*.py examples/*/*.py)

.PHONY: build demo test lint bench bench-peers gpu-check kernel deps clean

build: deps
	go build -o bin/tensorferry ./cmd/tensorferry

demo: build
	bin/tensorferry demo

# The race detector changes what allocates, so those tests run without it too.
test: build
	go test -race ./...
	go test -run Alloc ./...
	scripts/test-python.sh

lint: deps
	test -z "$$(gofmt -l $$(git ls-files '*.go'))" || { gofmt -d $$(git ls-files '*.go'); exit 1; }
	go vet ./...
	golangci-lint run ./...
	ruff check .
	ruff format --check $$(git ls-files '*.py')
	mypy --strict --cache-dir .cache/mypy $(PYTHON_SOURCE)

bench: build
	bin/tensorferry bench

# It needs NumPy, msgpack, torch and pyzmq.
bench-peers: build
	PYTHONPATH=python/src TENSORFERRY_BIN=$(CURDIR)/bin/tensorferry $${PYTHON:-python3} bench/peers.py

gpu-check: deps
	scripts/build-gpu-check.sh dist/gpu-check

# NVCC must be CUDA 12.0's, so that every driver from then on loads the PTX.
kernel:
	scripts/build-kernel.sh $(NVCC)

deps:
	@scripts/install-deps.sh

clean:
	rm -rf bin dist .cache
