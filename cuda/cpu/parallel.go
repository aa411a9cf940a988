package cpu

import (
	"runtime"
	"runtime/debug"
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
	poll = 500 * time.Microsecond
	// Yielding without a pause would slow the core's other hardware thread, which
	// may be the caller's. This many spins take a few microseconds.
	spinsPerYield = 256
)

var maxThreads = sync.OnceValue(func() int { return min(runtime.GOMAXPROCS(0), threadLimit) })

// job is a copy cut into chunks, which threads claim one by one. The caller
// works too, so it never waits for a helper that has yet to start.
type job struct {
	moves   []Move
	cuts    []cut // where each chunk starts, and then where the last ends
	claimed atomic.Int32
	done    atomic.Int32
	fault   atomic.Pointer[any] // what a chunk panicked with
}

// cut is a point in a list of moves.
type cut struct{ move, offset int }

// pool counts the helper goroutines, which all callers share. There are none while nothing is copied.
var pool struct {
	job     atomic.Pointer[job]
	helpers atomic.Int32
	callers atomic.Int32
}

func copyParallel(moves []Move, total, helpers int) {
	j := &job{moves: moves, cuts: splitChunks(moves, total, helpers+1)}
	helpers = min(helpers, maxThreads()-int(pool.callers.Add(1)))
	defer pool.callers.Add(-1)
	pool.job.Store(j)
	for n := pool.helpers.Load(); int(n) < helpers; n = pool.helpers.Load() {
		if pool.helpers.CompareAndSwap(n, n+1) {
			go runHelper()
		}
	}
	j.work()
	pool.job.CompareAndSwap(j, nil)
	for spins := 0; int(j.done.Load()) < len(j.cuts)-1; spins++ {
		relax()
		if spins > spinsPerYield {
			yield()
		}
	}
	fault := j.fault.Load()
	if fault != nil {
		panic(*fault)
	}
}

func splitChunks(moves []Move, left, threads int) []cut {
	cuts := make([]cut, 1, left/maxChunk+12*threads)
	at := cut{}
	for left > 0 {
		size := min(max(2*left/(2*threads+1), minChunk)&^(minChunk-1), maxChunk, left)
		left -= size
		at.offset += size
		for at.offset > len(moves[at.move].Src) {
			at = cut{at.move + 1, at.offset - len(moves[at.move].Src)}
		}
		cuts = append(cuts, at)
	}
	return cuts
}

// work copies chunks until none is left, and reports whether there was one.
func (j *job) work() (worked bool) {
	for chunks := len(j.cuts) - 1; int(j.claimed.Load()) < chunks; worked = true {
		i := int(j.claimed.Add(1))
		if i > chunks {
			break
		}
		j.copyChunk(j.cuts[i-1], j.cuts[i])
	}
	return worked
}

// copyChunk keeps a fault, as in a mapped file that was cut short, until all
// threads have ended. The caller then panics with it, and may recover.
func (j *job) copyChunk(from, to cut) {
	defer func() {
		cause := recover()
		if cause != nil {
			j.fault.Store(new(cause))
		}
		j.done.Add(1)
	}()
	stream(j.moves[from.move:to.move+1], from.offset, to.offset)
}

func runHelper() {
	debug.SetPanicOnFault(true)
	defer pool.helpers.Add(-1)
	for idle := time.Now(); time.Since(idle) < poll; {
		if j := pool.job.Load(); j != nil && j.work() {
			idle = time.Now()
		} else if !awaitJobAfter(j) {
			yield()
		}
		if int(pool.callers.Load()+pool.helpers.Load()) > maxThreads() {
			return // the callers need the processors
		}
	}
}

// awaitJobAfter spins a little, and reports whether the pool's job has changed.
func awaitJobAfter(j *job) bool {
	for range spinsPerYield {
		relax()
		if pool.job.Load() != j {
			return true
		}
	}
	return false
}

// yield offers the core to any thread that wants it, in this process or another.
func yield() {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}
