// Package fake builds a strict fake of libcuda.so.1 and runs tests on it, so
// that a machine without a GPU exercises the real cgo path. It is for this
// project's tests only, and its API may change in any release.
//
// The fake punishes what a GPU would, and says why on standard error:
//   - Work is done only when a sync or an event reports that it has ended, and
//     the first poll of an event with work before it says "not ready". An
//     event that was never recorded counts as done.
//   - Reading or writing a device address on the host crashes.
//   - The current context is per thread.
//   - A copy lies within one device allocation, though allocations are
//     neighbours, and within one registration or outside all of them.
//   - Registrations are disjoint, writable unless flagged, and under 2 GiB.
//   - Freeing or unregistering under a pending copy loses the context, and so
//     does unregistering what has been unmapped.
//   - A batch has at most 8,192 copies, runs them out of order, refuses the
//     legacy stream, and reads its sources at once unless given stream order.
//
// Its GPUs have 16 GiB, committed when written, and names that start with
// "Fake". Its times mean nothing. To build it without Go:
//
//	cc -shared -fPIC -O2 -pthread -o DIR/libcuda.so.1 native/fake/src/*.c
//
// Add -DFAKE_CUDA_VERSION=12080, say, for an older driver. A process finds it
// by LD_LIBRARY_PATH=DIR, and it reads these variables when loaded:
//
//	FAKE_CUDA_DEVICES        the number of GPUs, 0 to 8; 1 by default
//	FAKE_CUDA_HOST_POINTERS  0 for a GPU that faults on registered memory in a batch
//	FAKE_CUDA_FAIL           SYMBOL:NTH:CODE,... fails the nth call, or each if 0
//	FAKE_CUDA_COUNTERS       a file in which to count calls
package fake

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
)

//go:embed src
var sources embed.FS

const libraryName = "libcuda.so.1"

// Flavour is the CUDA version of the driver to imitate. Zero means CUDA13.
type Flavour int

// The flavours differ in which symbols they have.
const (
	CUDA13   Flavour = 13000 // both signatures of cuMemcpyBatchAsync
	CUDA12_8 Flavour = 12080 // only the first
	CUDA12_4 Flavour = 12040 // neither
	CUDA11_2 Flavour = 11020 // too old to use: no cuDeviceGetUuid_v2
)

func (f Flavour) String() string {
	f = cmp.Or(f, CUDA13)
	return fmt.Sprintf("%d.%d", f/1000, f%1000/10)
}

// Build compiles the fake with $CC, or else cc, and puts libcuda.so.1 in dir,
// atomically.
func Build(dir string, flavour Flavour) error {
	if err := build(dir, flavour); err != nil {
		return fmt.Errorf("build the fake CUDA driver: %w", err)
	}
	return nil
}

func build(dir string, flavour Flavour) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	work, err := os.MkdirTemp(dir, "build")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := os.CopyFS(work, sources); err != nil {
		return err
	}
	files, err := fs.Glob(sources, "src/*.c")
	if err != nil {
		return err
	}
	args := append(strings.Fields(cmp.Or(os.Getenv("CC"), "cc")), "-shared", "-fPIC", "-O2", "-pthread",
		fmt.Sprintf("-DFAKE_CUDA_VERSION=%d", cmp.Or(flavour, CUDA13)), "-o", libraryName)
	cmd := exec.Command(args[0], append(args[1:], files...)...)
	cmd.Dir = work
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", args[0], err, out)
	}
	return os.Rename(filepath.Join(work, libraryName), filepath.Join(dir, libraryName))
}

var cacheMu sync.Mutex // keeps parallel tests from building the same flavour

// cached returns a folder that holds the library. It is in the user's cache,
// under a hash of the sources, so all test binaries share one build.
func cached(flavour Flavour) (string, error) {
	root, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	files, err := fs.Glob(sources, "src/*")
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	for _, name := range files {
		data, err := sources.ReadFile(name)
		if err != nil {
			return "", err
		}
		hash.Write(data)
	}
	dir := filepath.Join(root, "tensorferry", fmt.Sprintf("fake-cuda-%s-%s-%x", flavour, runtime.GOARCH, hash.Sum(nil)[:8]))

	cacheMu.Lock()
	defer cacheMu.Unlock()
	if _, err := os.Stat(filepath.Join(dir, libraryName)); err == nil {
		return dir, nil
	}
	return dir, Build(dir, flavour)
}
