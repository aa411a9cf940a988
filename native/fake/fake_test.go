package fake

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/native"
)

func TestPunishes(t *testing.T) {
	if OnRealDriver() {
		t.Skip("tests the fake driver")
	}
	dir, err := cached(CUDA13)
	if err != nil {
		dir = t.TempDir()
		require.NoError(t, Build(dir, CUDA13))
	}
	program := filepath.Join(t.TempDir(), "misuse")
	out, err := exec.Command("cc", "-pthread", "-o", program, "testdata/misuse.c", "-L"+dir, "-l:"+libraryName).CombinedOutput()
	require.NoError(t, err, "%s", out)

	run := func(t *testing.T, opts Options, args ...string) string {
		cmd := exec.Command(program, args...)
		cmd.Env = append(os.Environ(), Env(t, opts)...)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	cases := strings.Fields(run(t, Options{}))
	require.NotEmpty(t, cases)
	counters := NewCounters(t)
	require.Zero(t, counters.Calls("cuInit"))
	for _, name := range cases {
		t.Run(name, func(t *testing.T) {
			run(t, Options{NoHostPointers: strings.HasSuffix(name, "without_host_pointers"), Counters: counters}, name)
		})
	}
	require.GreaterOrEqual(t, counters.Calls("cuInit"), len(cases), "counters add up over processes and outlive them")
}

func TestInjectsTheNthCall(t *testing.T) {
	if !Rerun(t, Options{Fail: []Failure{{"cuMemAlloc_v2", 2, 2}, {"cuEventCreate", 0, 1}}}) {
		return
	}
	ctx, err := native.Open(0)
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(ctx.Name, "Fake"), ctx.Name)
	for nth := 1; nth <= 3; nth++ {
		_, err := ctx.Alloc(1)
		require.Equal(t, nth == 2, err != nil, "call %d: %v", nth, err)
		require.Equal(t, nth, Calls(t, "cuMemAlloc_v2"))
		_, err = ctx.NewEvent()
		require.EqualError(t, err, "cuEventCreate: CUDA_ERROR_INVALID_VALUE (1)")
	}
	require.NoError(t, ctx.Close())
}

// A Rerun that hid its child's failure would make every GPU test pass.
func TestRerunAdoptsTheOutcome(t *testing.T) {
	const variable = "FAKE_CUDA_TEST_OUTCOME"
	if outcome := os.Getenv(variable); outcome != "" {
		if Rerun(t, Options{}) {
			map[string]func(...any){"PASS": t.Log, "FAIL": t.Error, "SKIP": t.Skip}[outcome]("from the child")
		}
		return
	}
	if OnRealDriver() {
		t.Skip("tests the fake driver")
	}
	self, err := os.Executable()
	require.NoError(t, err)
	for _, outcome := range []string{"PASS", "FAIL", "SKIP"} {
		cmd := exec.Command(self, childFlags(t)...)
		cmd.Env = append(os.Environ(), variable+"="+outcome, "GORACE=atexit_sleep_ms=0")
		out, err := cmd.CombinedOutput()
		require.Equal(t, outcome == "FAIL", err != nil, "%s", out)
		require.Contains(t, string(out), "\n--- "+outcome+": "+t.Name())
	}
}
