package shm

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func cgroupWith(files map[string]int64) fstest.MapFS {
	root := fstest.MapFS{
		"proc/self/cgroup":    {Data: []byte("0::/\n")},
		"proc/self/mountinfo": {Data: []byte("30 25 0:26 / /cgroup rw - cgroup2 cgroup2 rw\n")},
	}
	for name, bytes := range files {
		root["cgroup/"+name] = &fstest.MapFile{Data: fmt.Appendln(nil, bytes)}
	}
	return root
}

func TestMemoryHighIsALimit(t *testing.T) {
	for _, files := range []map[string]int64{
		{"memory.high": 100 * mib},
		{"memory.high": 100 * mib, "memory.max": 1 << 30},
	} {
		require.NoError(t, checkHeadroom(cgroupWith(files), 50*mib))
		err := checkHeadroom(cgroupWith(files), 200*mib)
		require.ErrorIs(t, err, ErrNoMemory)
		require.ErrorContains(t, err, "/cgroup/memory.high")
	}
}

// sharedCgroup is charged for the pages of the segments named "rival". Its first two readers both find it empty.
type sharedCgroup struct {
	limit    int64
	readers  atomic.Int32
	together sync.WaitGroup
}

func (c *sharedCgroup) Open(name string) (fs.File, error) {
	var used int64
	if name == "cgroup/memory.current" {
		used = rivalBytes()
		if c.readers.Add(1) <= 2 {
			c.together.Done()
			c.together.Wait()
		}
	}
	return cgroupWith(map[string]int64{"memory.max": c.limit, "memory.current": used}).Open(name)
}

func rivalBytes() (total int64) {
	sizes := make(map[uint64]int64)
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		var stat unix.Stat_t
		target, _ := os.Readlink(link)
		if strings.HasPrefix(target, "/memfd:rival") && unix.Stat(link, &stat) == nil {
			sizes[stat.Ino] = stat.Blocks * 512
		}
	}
	for _, size := range sizes {
		total += size
	}
	return total
}

func TestTwoSegmentsDoNotCountTheSameHeadroom(t *testing.T) {
	const size = 48 * mib
	cgroup := &sharedCgroup{limit: size + size/2}
	cgroup.together.Add(2)
	var made [2]*Segment
	var failures [2]error
	var maxContenders sync.WaitGroup
	for i := range made {
		maxContenders.Go(func() { made[i], failures[i] = createUnder(cgroup, "rival", size, -1) })
	}
	maxContenders.Wait()
	require.EqualValues(t, size, rivalBytes(), "one has its pages, and the other none")
	for i, segment := range made {
		if segment != nil {
			require.NoError(t, segment.Close())
			require.ErrorIs(t, failures[1-i], ErrNoMemory)
		}
	}
}
