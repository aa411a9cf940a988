package fake

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"github.com/tensorferry/tensorferry/native/kernel"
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
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	work, err := os.MkdirTemp(dir, "build")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	// The sources keep their places relative to each other.
	fakeDir, kernelDir := filepath.Join(work, "fake"), filepath.Join(work, "kernel")
	if err := errors.Join(os.CopyFS(fakeDir, sources), os.Mkdir(kernelDir, 0o700),
		os.WriteFile(filepath.Join(kernelDir, "move.h"), []byte(kernel.Indexing), 0o600)); err != nil {
		return err
	}
	files, _ := fs.Glob(sources, "src/*.c") // only a malformed pattern is an error
	args := append(strings.Fields(cmp.Or(os.Getenv("CC"), "cc")), "-shared", "-fPIC", "-O2", "-pthread",
		fmt.Sprintf("-DFAKE_CUDA_VERSION=%d", cmp.Or(flavour, CUDA13)), "-o", libraryName)
	cmd := exec.Command(args[0], append(args[1:], files...)...)
	cmd.Dir = fakeDir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build the fake CUDA driver: %s: %w\n%s", args[0], err, out)
	}
	return os.Rename(filepath.Join(fakeDir, libraryName), filepath.Join(dir, libraryName))
}

var cacheMu sync.Mutex // keeps parallel tests from building the same flavour

// cached returns a folder that holds the library. It is in the user's cache,
// under a hash of the sources, so all test binaries share one build.
func cached(flavour Flavour) (string, error) {
	root, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	hash.Write([]byte(kernel.Indexing))
	files, _ := fs.Glob(sources, "src/*")
	for _, name := range files {
		data, _ := sources.ReadFile(name) // reading an embedded file cannot fail
		hash.Write(data)
	}
	name := fmt.Sprintf("fake-cuda-%s-%s-%x", flavour, runtime.GOARCH, hash.Sum(nil)[:8])
	dir := filepath.Join(root, "tensorferry", name)

	cacheMu.Lock()
	defer cacheMu.Unlock()
	if _, err := os.Stat(filepath.Join(dir, libraryName)); err == nil {
		return dir, nil
	}
	return dir, Build(dir, flavour)
}
