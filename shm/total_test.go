package shm

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

func TestTotalMemoryIsTheLeastOfTheHostsAndTheCgroups(t *testing.T) {
	root := fstest.MapFS{}
	_, known := totalMemory(root)
	require.False(t, known)
	for _, step := range []struct {
		file, text string
		total      int64
	}{
		{"proc/meminfo", "MemTotal: 8192 kB\nMemAvailable: 1 kB\n", 8 * mib},
		{"proc/self/cgroup", "0::/a/b\n", 8 * mib},
		{"proc/self/mountinfo", "30 25 0:26 / /cgroup rw - cgroup2 cgroup2 rw\n", 8 * mib},
		{"cgroup/a/b/memory.max", "16777216\n", 8 * mib},
		{"cgroup/a/memory.max", "2097152\n", 2 * mib},
		{"cgroup/a/memory.current", "1048576\n", 2 * mib},
	} {
		root[step.file] = &fstest.MapFile{Data: []byte(step.text)}
		total, _ := totalMemory(root)
		require.Equal(t, step.total, total, step.file)
	}
}
