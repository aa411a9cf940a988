package fake

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	deviceVariable = "TENSORFERRY_TEST_GPU" // "1": use the driver that the loader finds
	rerunVariable  = "FAKE_CUDA_TEST"       // the test that this process was started for
)

// Options configures the fake. The zero value is one healthy GPU on CUDA 13.
type Options struct {
	Flavour Flavour
	Devices int // how many GPUs; 0 means one, and NoDevices none
	// Visible is CUDA_VISIBLE_DEVICES. If nil, all GPUs are visible, whatever
	// the test's own environment says.
	Visible *string
	// NoHostPointers gives a GPU that cannot use the host's address of
	// registered memory, as under WSL.
	NoHostPointers bool
	NoIPC          bool // the IPC calls answer "not supported"
	Exclusive      bool // one context among the processes that share Counters
	StickyUnknown  bool // an injected error 999 loses the context
	NUMANode       *int // device attribute 134; nil for -1
	Fail           []Failure
	Counters       *Counters // where to count calls, if the caller wants to read them
}

// NoDevices, as Options.Devices, gives a driver that sees no GPU.
const NoDevices = -1

// UUID returns the UUID of a fake GPU, by its index when all are visible.
func UUID(index int) string { return fmt.Sprintf("GPU-face0203-0405-0607-0809-0a0b0c0d0e%02x", index) }

// Failure makes a call return an error and do nothing. Codes 214, 700 and 719
// also lose the context. Code 0 claims success, as a broken driver might.
type Failure struct {
	Symbol string // the exact name, such as "cuMemHostRegister_v2"
	Nth    int    // which of a process's calls, from 1; 0 means all
	Code   int    // the CUresult
}

// OnRealDriver reports whether TENSORFERRY_TEST_GPU=1 asks tests to use
// whichever libcuda.so.1 the loader finds. They then need no compiler.
func OnRealDriver() bool { return os.Getenv(deviceVariable) == "1" }

// Env returns the variables that put a process on the fake, to be appended to
// its environment. If OnRealDriver, it skips the test instead.
func Env(t testing.TB, opts Options) []string {
	t.Helper()
	if OnRealDriver() {
		t.Skip("needs the fake driver, and " + deviceVariable + " is set")
	}
	path, err := cached(opts.Flavour)
	if err != nil {
		t.Logf("building the fake driver outside the cache: %v", err)
		path = t.TempDir()
		require.NoError(t, Build(path, opts.Flavour))
	}
	if inherited := os.Getenv("LD_LIBRARY_PATH"); inherited != "" {
		path += ":" + inherited
	}
	var failures []string
	for _, f := range opts.Fail {
		failures = append(failures, fmt.Sprintf("%s:%d:%d", f.Symbol, f.Nth, f.Code))
	}
	digit := map[bool]string{false: "0", true: "1"}
	if opts.Counters == nil {
		opts.Counters = NewCounters(t)
	}
	return []string{
		"LD_LIBRARY_PATH=" + path,
		fmt.Sprint("FAKE_CUDA_DEVICES=", max(cmp.Or(opts.Devices, 1), 0)),
		"CUDA_VISIBLE_DEVICES=" + *cmp.Or(opts.Visible, new("0,1,2,3,4,5,6,7")),
		"FAKE_CUDA_HOST_POINTERS=" + digit[!opts.NoHostPointers],
		"FAKE_CUDA_NO_IPC=" + digit[opts.NoIPC],
		"FAKE_CUDA_EXCLUSIVE=" + digit[opts.Exclusive],
		"FAKE_CUDA_STICKY_UNKNOWN=" + digit[opts.StickyUnknown],
		fmt.Sprint("FAKE_CUDA_NUMA_NODE=", *cmp.Or(opts.NUMANode, new(-1))),
		"FAKE_CUDA_FAIL=" + strings.Join(failures, ","),
		countersVariable + "=" + opts.Counters.path,
	}
}

// OnDevice is Rerun for a test that suits real hardware too. If OnRealDriver,
// it returns true at once; otherwise the test gets a healthy fake.
func OnDevice(t *testing.T) bool {
	t.Helper()
	return OnRealDriver() || Rerun(t, Options{})
}

// Rerun runs the calling test or subtest again in a child process on the fake,
// since a process picks its driver once. It returns true in the child. In the
// parent it adopts the child's outcome and returns false:
//
//	if !fake.Rerun(t, fake.Options{}) {
//		return
//	}
//
// Processes that the child starts inherit the fake and its counters. If
// OnRealDriver, Rerun skips the test.
func Rerun(t *testing.T, opts Options) bool {
	t.Helper()
	name := os.Getenv(rerunVariable)
	if name == t.Name() {
		return true
	}
	require.Empty(t, name, "this process already runs on the fake; call Rerun in a test or in its subtests, not both")
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, childFlags(t)...)
	cmd.Env = append(os.Environ(), Env(t, opts)...)
	// By default the race detector sleeps for a second at exit.
	cmd.Env = append(cmd.Env, rerunVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()

	// The margin keeps tools from reading the child's verdicts as this process's.
	quoted := "| " + strings.ReplaceAll(strings.TrimSpace(string(out)), "\n", "\n| ")
	switch {
	case err != nil:
		t.Fatalf("on the fake driver: %v\n%s", err, quoted)
	case bytes.Contains(out, []byte("--- SKIP: "+t.Name()+" (")):
		t.Skipf("on the fake driver:\n%s", quoted)
	case !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" (")):
		t.Fatalf("the test did not run on the fake driver:\n%s", quoted)
	}
	return false
}

func childFlags(t *testing.T) []string {
	levels := strings.Split(t.Name(), "/")
	for i, level := range levels {
		levels[i] = "^" + regexp.QuoteMeta(level) + "$"
	}
	flags := []string{"-test.v", "-test.run=" + strings.Join(levels, "/")}
	if deadline, ok := t.Deadline(); ok {
		// The child times out first, so that its stacks are the ones shown.
		flags = append(flags, fmt.Sprint("-test.timeout=", time.Until(deadline)/10*9))
	}
	for _, name := range []string{"test.short", "test.gocoverdir"} {
		if f := flag.Lookup(name); f != nil && f.Value.String() != f.DefValue {
			flags = append(flags, "-"+name+"="+f.Value.String())
		}
	}
	return flags
}
