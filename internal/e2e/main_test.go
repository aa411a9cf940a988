package e2e

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

const moduleRoot = "../.."

// binaryVariable names a built command, which the tests then use in place of their own.
const binaryVariable = "TENSORFERRY_TEST_BIN"

var buildDir string

var thorough = flag.Bool("thorough", false, "take more turns, send 2 GiB, and measure how costs grow")

// The command with its checks, which are the race detector if the tests have it, and as users get it.
var (
	binary = sync.OnceValues(func() (string, error) {
		if raceEnabled() {
			return build("-race")
		}
		return build("-tags=invariants")
	})
	plainBinary = sync.OnceValues(func() (string, error) { return build("-race=false") })
)

func TestMain(m *testing.M) {
	if worker := os.Getenv(clientVariable); worker != "" {
		os.Exit(runClient(worker))
	}
	if words := os.Getenv(jobsVariable); words != "" {
		os.Exit(serveJobs(strings.Fields(words)))
	}
	if os.Getenv("TENSORFERRY_GRAPH") != "" {
		os.Exit(serveNodes())
	}
	// The tests mostly wait, so more of them than there are cores may run.
	_ = flag.Set("test.parallel", strconv.Itoa(max(4, min(runtime.NumCPU(), 8))))
	var err error
	buildDir, err = os.MkdirTemp("", "tensorferry-e2e")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
		_ = os.RemoveAll(buildDir)
		os.Exit(status)
	}))
}

func raceEnabled() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func build(option string) (string, error) {
	if path := os.Getenv(binaryVariable); path != "" {
		return exec.LookPath(path)
	}
	noteSources()
	path := filepath.Join(buildDir, option, "tensorferry")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", option, "-o", path, "./cmd/tensorferry")
	cmd.Dir = moduleRoot
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%v: %w\n%s", cmd, err, output)
	}
	return path, nil
}

// noteSources looks at the module's sources, which makes `go test` drop its
// cached result when one changes. It cannot see what a child process reads.
func noteSources() {
	_ = filepath.WalkDir(moduleRoot, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != moduleRoot && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if slices.Contains([]string{".go", ".c", ".h", ".s"}, filepath.Ext(path)) {
			_, _ = os.Stat(path)
		}
		return nil
	})
}
