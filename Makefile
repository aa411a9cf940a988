# go-nvml calls functions that NVIDIA's header has deprecated.
export CGO_CFLAGS := -O2 -g -Wno-deprecated-declarations

NVCC ?= nvcc
CONCURRENT := ./arena ./client ./cuda/... ./worker $(addprefix ./internal/,core remote weights reload queues cache jobs graph events httpd proc spin) \
	$(addprefix ./internal/transport/,bulk peer sock)
LONG := SoakKeeps|AMillionPasses|TenThousandRequests|FourReaders|CancelsAtRandomPoints
TWO_HOSTS := UCX|Hosts|MidTransfer|FullReceiver|Revoking|Weights|Download|CacheEntries|TransfersOutlive|AnswerCannotComeBack
INTERRUPT_TESTS := TENSORFERRY_TEST_INTERRUPTS=2000 scripts/test-python.sh -q tests/test_verdicts.py tests/test_graph_interrupts.py
PYTHON_SOURCE := python/src/tensorferry python/src/_tensorferry_command.py $(wildcard bench/*.py bench/soak/*.py examples/*.py examples/*/*.py)

.PHONY: build program module demo test test-go test-python test-ci test-ucx test-engines test-module test-thorough lint api dist check-install bench bench-peers bench-hosts bench-cache bench-vllm gpu-check kernel deps python-deps clean

build: program module

program: deps
	go build -o bin/tensorferry ./cmd/tensorferry

# It leaves the Python package importable from python/src.
module: deps
	scripts/build-module.sh

demo: program
	bin/tensorferry demo

# The two suites run side by side, and each to its end. The -o flags say that all is built.
test: python-deps build
	@$(MAKE) --no-print-directory -j2 -k -o deps -o python-deps -o build test-go test-python

# The tag overwrites freed bytes, in the tests' worker processes too. The longest package starts first.
test-go: deps
	go test -vet=off -tags invariants ./internal/e2e ./...

test-python: python-deps build
	scripts/test-python.sh

# What CI adds to `make test`: the race detector, and the full length of the soak and its like.
test-ci: python-deps build
	go test -vet=off -race $(CONCURRENT)
	go test -vet=off -tags invariants ./internal/e2e -thorough -run '$(LONG)'
	$(INTERRUPT_TESTS)

# The tests that cross hosts, and the pool's soak, on the transport ucx. It installs UCX, with micromamba.
test-ucx: python-deps build
	ucx=$$(scripts/install-ucx.sh) && scripts/check-ucx-headers.sh $$ucx/include && export LD_LIBRARY_PATH=$$ucx/lib PATH=$$PATH:$$ucx/bin && \
	go test -vet=off -race ./internal/transport/ucx -transport ucx && \
	go test -vet=off -tags invariants ./internal/e2e -transport ucx -run '$(TWO_HOSTS)'

# The integrations, in the real engines on the CPU. It installs them, with micromamba.
test-engines: build
	scripts/test-engines.sh
	scripts/test-adapters.sh

# The Python client's compiled module, under AddressSanitizer.
test-module: python-deps build
	scripts/test-module.sh

# Every package and process under the race detector, with longer runs.
test-thorough: python-deps build
	go test -race -timeout 30m $$(go list ./... | grep -vE "/(client|e2e)$$")
	go test -race -timeout 30m ./client ./internal/e2e -thorough
	$(INTERRUPT_TESTS)

lint: deps
	test -z "$$(gofmt -l $$(git ls-files '*.go'))" || { gofmt -d $$(git ls-files '*.go'); exit 1; }
	golangci-lint run ./...
	ruff check .
	ruff format --check $$(git ls-files '*.py' '*.pyi')
	mypy --strict --cache-dir .cache/mypy $(PYTHON_SOURCE)

# Rewrites the records of what users rely on. Their tests tell a break from an addition.
api: python-deps module
	UPDATE_RECORDS=1 go test -count=1 -v -run 'IsRecorded$$' ./internal ./internal/wire ./internal/pool/state ./internal/pool/api ./cmd/tensorferry
	UPDATE_RECORDS=1 scripts/test-python.sh -q -s tests/test_api.py -k is_recorded

dist: deps
	scripts/build-dist.sh dist

check-install: dist
	scripts/check-install.sh dist

bench: program
	bin/tensorferry bench

# It needs NumPy, and leaves out the peers that lack torch, pyzmq or iceoryx2.
bench-peers: build
	PYTHONPATH=python/src TENSORFERRY_BIN=$(CURDIR)/bin/tensorferry $${PYTHON:-python3} bench/peers.py
	PYTHONPATH=python/src TENSORFERRY_BIN=$(CURDIR)/bin/tensorferry $${PYTHON:-python3} bench/peers_queues.py

# It installs UCX with micromamba, and NIXL and Mooncake with pip. It needs NumPy, `ip` and user namespaces.
bench-hosts: build
	ucx=$$(scripts/install-ucx.sh) && engines=$$(scripts/install-transfer-engines.sh) && \
	LD_LIBRARY_PATH=$$ucx/lib PYTHONPATH=python/src:$$engines TENSORFERRY_BIN=$(CURDIR)/bin/tensorferry $${PYTHON:-python3} bench/hosts.py

bench-vllm: build
	scripts/test-engines.sh --run bench/first_token.py

bench-cache: build
	PYTHONPATH=python/src TENSORFERRY_BIN=$(CURDIR)/bin/tensorferry $${PYTHON:-python3} bench/cache.py

gpu-check: module
	scripts/build-gpu-check.sh dist/gpu-check

# NVCC must be CUDA 12.0's, so that every driver from then on loads the PTX.
kernel:
	scripts/build-kernel.sh $(NVCC)

deps:
	@scripts/install-deps.sh

# It comes first, so that one message names all that is missing, before the long part.
python-deps:
	@scripts/test-python.sh --prepare

clean:
	rm -rf bin build dist .cache
