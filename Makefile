# go-nvml calls functions that NVIDIA's header has deprecated.
export CGO_CFLAGS := -O2 -g -Wno-deprecated-declarations

.PHONY: build demo test lint bench gpu-check deps clean

build: deps
	go build -o bin/tensorferry ./cmd/tensorferry

demo: build
	bin/tensorferry demo

bench: build
	bin/tensorferry bench

# The race detector changes what allocates, so those tests run without it too.
test: deps
	go test -race ./...
	go test -run Alloc ./...

lint: deps
	test -z "$$(gofmt -l .)" || { gofmt -d .; exit 1; }
	go vet ./...
	golangci-lint run ./...

gpu-check: deps
	scripts/build-gpu-check.sh dist/gpu-check

deps:
	@scripts/install-deps.sh

clean:
	rm -rf bin dist .cache
