package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A copy is bound by memory, which a few threads saturate.
	threadLimit = 8
	// Chunks shrink towards the end of a job, so that threads end together. The
	// largest bounds the time for which a thread cannot be preempted.
	minChunk = 32 << 10
	maxChunk = 1 << 20
	// poll is how long a helper looks for more work before it ends. Waking a
	// thread takes a good part of the time that a pass of a few megabytes does.
	poll = 50 * time.Microsecond
)

var maxThreads = sync.OnceValue(func() int { return min(runtime.GOMAXPROCS(0), threadLimit) })

// job is a copy cut into chunks, which threads claim one by one. The caller
// works too, so it never waits for a helper that has yet to start.
type job struct {
	moves   []Move
	ends    []int // of each chunk, in moves
	claimed atomic.Int32
	done    atomic.Int32
}

// crew is the helper goroutines, shared by all callers. There are none at rest.
var crew struct {
	job     atomic.Pointer[job]
	helpers atomic.Int32
	spare   sync.Pool // of *job, for their slices
}

func share(moves []Move, total, helpers int) {
	j := new(job)
	if old, ok := crew.spare.Get().(*job); ok {
		j.moves, j.ends = old.moves[:0], old.ends[:0]
	}
	j.cut(moves, total, helpers+1)
	crew.job.Store(j)
	for n := crew.helpers.Load(); int(n) < helpers; n = crew.helpers.Load() {
		if crew.helpers.CompareAndSwap(n, n+1) {
			go help()
		}
	}
	j.work()
	crew.job.CompareAndSwap(j, nil)
	for spins := 0; int(j.done.Load()) < len(j.ends); spins++ {
		if spins > 1<<14 {
			yield()
		}
	}
	clear(j.moves)
	crew.spare.Put(j)
}

func (j *job) cut(moves []Move, left, threads int) {
	room := 0
	for _, m := range moves {
		for len(m.Src) > 0 {
			if room == 0 {
				room = min(max(left/(2*threads), minChunk)&^(minChunk-1), maxChunk)
			}
			n := min(len(m.Src), room)
			j.moves = append(j.moves, Move{m.Dst[:n], m.Src[:n]})
			m, left, room = Move{m.Dst[n:], m.Src[n:]}, left-n, room-n
			if room == 0 || left == 0 {
				j.ends = append(j.ends, len(j.moves))
			}
		}
	}
}

// work copies chunks until none is left, and reports whether there was one.
func (j *job) work() (worked bool) {
	for int(j.claimed.Load()) < len(j.ends) {
		i := int(j.claimed.Add(1)) - 1
		if i >= len(j.ends) {
			break
		}
		start := 0
		if i > 0 {
			start = j.ends[i-1]
		}
		Stream(j.moves[start:j.ends[i]])
		j.done.Add(1)
		worked = true
	}
	return worked
}

func help() {
	defer crew.helpers.Add(-1)
	for idle := time.Now(); time.Since(idle) < poll; {
		if j := crew.job.Load(); j != nil && j.work() {
			idle = time.Now()
		} else {
			yield()
		}
	}
}

// yield offers the core to any thread that wants it, in this process or another.
func yield() {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}
