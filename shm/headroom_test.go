package shm

import (
	"fmt"
	"math"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHeadroom(t *testing.T) {
	const (
		v2Mount     = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
		v1Mount     = "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
		v1Unlimited = "9223372036854771712\n"
	)
	mb := func(n int64) string { return fmt.Sprintln(n * mib) }

	for name, c := range map[string]struct {
		files map[string]string
		left  int64 // MiB
		says  []string
	}{
		"host": {
			left: 8192, says: []string{"8.0 GiB is left on the host", "free some memory"},
		},
		"v2 counts page cache as free but not shared memory": {
			files: map[string]string{
				"proc/self/cgroup":               "0::/a\n",
				"proc/self/mountinfo":            v2Mount,
				"sys/fs/cgroup/a/memory.max":     mb(1024),
				"sys/fs/cgroup/a/memory.current": mb(900),
				"sys/fs/cgroup/a/memory.stat": "file " + mb(800) + "shmem " + mb(500) +
					"inactive_file " + mb(200) + "active_file " + mb(100),
			},
			left: 424, says: []string{"424 MiB is left", "limit of 1.0 GiB (/sys/fs/cgroup/a/memory.max)", "raise the limit"},
		},
		"v2 ancestor is tighter": {
			files: map[string]string{
				"proc/self/cgroup":                   "0::/a/b/c\n",
				"proc/self/mountinfo":                v2Mount,
				"sys/fs/cgroup/a/b/c/memory.max":     mb(1024),
				"sys/fs/cgroup/a/b/c/memory.current": mb(10),
				"sys/fs/cgroup/a/b/memory.max":       "max\n",
				"sys/fs/cgroup/a/memory.max":         mb(2048),
				"sys/fs/cgroup/a/memory.current":     mb(1948),
			},
			left: 100, says: []string{"/sys/fs/cgroup/a/memory.max"},
		},
		"v2 in a cgroup namespace": {
			files: map[string]string{
				"proc/self/cgroup":             "0::/\n",
				"proc/self/mountinfo":          v2Mount,
				"sys/fs/cgroup/memory.max":     mb(512),
				"sys/fs/cgroup/memory.current": mb(12),
			},
			left: 500,
		},
		"v2 outside the namespace": {
			files: map[string]string{
				"proc/self/cgroup":         "0::/../other\n",
				"proc/self/mountinfo":      v2Mount,
				"sys/fs/cgroup/memory.max": mb(512),
			},
			left: 8192,
		},
		"v1 beside an empty v2": {
			files: map[string]string{
				"proc/self/cgroup":                             "5:cpu,cpuacct:/x\n4:memory:/a\n0::/\n",
				"proc/self/mountinfo":                          v2Mount + v1Mount,
				"sys/fs/cgroup/memory/memory.limit_in_bytes":   v1Unlimited,
				"sys/fs/cgroup/memory/x/memory.limit_in_bytes": mb(1),
				"sys/fs/cgroup/memory/a/memory.limit_in_bytes": mb(1024),
				"sys/fs/cgroup/memory/a/memory.usage_in_bytes": mb(1000),
				"sys/fs/cgroup/memory/a/memory.stat":           "inactive_file 1\ntotal_inactive_file " + mb(300),
			},
			left: 324, says: []string{"a/memory.limit_in_bytes"},
		},
		"v1 mounted from the container's own group": {
			files: map[string]string{
				"proc/self/cgroup":                    "4:memory:/docker/f00/job\n",
				"proc/self/mountinfo":                 `40 36 0:36 /docker/f00 /my\040cgroup ro - cgroup cgroup rw,memory` + "\n",
				"my cgroup/job/memory.limit_in_bytes": mb(256),
				"my cgroup/job/memory.usage_in_bytes": mb(56),
			},
			left: 200,
		},
		"v1 limit on an unseen ancestor": {
			files: map[string]string{
				"proc/self/cgroup":                           "4:memory:/\n",
				"proc/self/mountinfo":                        v1Mount,
				"sys/fs/cgroup/memory/memory.limit_in_bytes": v1Unlimited,
				"sys/fs/cgroup/memory/memory.usage_in_bytes": mb(100),
				"sys/fs/cgroup/memory/memory.stat":           "hierarchical_memory_limit " + mb(400),
			},
			left: 300, says: []string{"400 MiB (inherited by /sys/fs/cgroup/memory)"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemFree: 1 kB\nMemAvailable:    8388608 kB\n")}}
			for name, text := range c.files {
				root[name] = &fstest.MapFile{Data: []byte(text)}
			}
			left := c.left * mib
			assert.NoError(t, checkHeadroom(root, left-margin-left/512))
			assert.ErrorIs(t, checkHeadroom(root, math.MaxInt64), ErrNoMemory)

			err := checkHeadroom(root, left-margin)
			require.ErrorIs(t, err, ErrNoMemory)
			for _, text := range append(c.says, "need "+byteCount(left-margin)) {
				assert.ErrorContains(t, err, text)
			}
		})
	}
}

func TestUnknownHeadroomIsNoError(t *testing.T) {
	assert.NoError(t, checkHeadroom(fstest.MapFS{}, 1<<40))
}
