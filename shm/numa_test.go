package shm

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestCreateOnPrefersANode(t *testing.T) {
	create := func(node int) *Segment {
		s, err := CreateOn("numa", 1<<20, node)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, s.Close()) })
		return s
	}
	for _, absent := range []int{maxNodes - 1, maxNodes} {
		require.Less(t, create(absent).Node(), absent)
	}
	node := create(-1).Node()
	if node < 0 {
		t.Skip("the kernel does not tell where pages are")
	}
	s := create(node)
	require.Equal(t, node, s.Node())
	policies, err := os.ReadFile("/proc/self/numa_maps")
	require.NoError(t, err)
	require.Contains(t, string(policies), fmt.Sprintf("%x prefer:%d ", &s.Bytes()[0], node))
}

func TestConfineMovesEveryThread(t *testing.T) {
	const variable = "TEST_CONFINE"
	if os.Getenv(variable) == "" {
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"=1", "GORACE=atexit_sleep_ms=0")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return
	}
	require.NoError(t, ConfineTo(-1))
	require.ErrorContains(t, ConfineTo(maxNodes), "NUMA node 1024")

	var allowed, want unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	want.Set(cpu)
	require.NoError(t, confine(fmt.Sprintf("%d,5000-5003", cpu)))
	require.NoError(t, confine("0-1023"), "it never widens")
	require.ErrorContains(t, confine(strconv.Itoa(cpu+1)), "none of them")
	require.ErrorContains(t, confine(""), "none of them")

	threads, err := os.ReadDir("/proc/self/task")
	require.NoError(t, err)
	require.Greater(t, len(threads), 1)
	for _, thread := range threads {
		id, err := strconv.Atoi(thread.Name())
		require.NoError(t, err)
		require.NoError(t, unix.SchedGetaffinity(id, &allowed))
		require.Equal(t, want, allowed)
	}
}
