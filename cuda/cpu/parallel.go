package cpu

import (
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/spin"
)

const (
	// A copy is bound by memory, which a few threads saturate.
	threadLimit = 8
	// Chunks shrink towards the end of a job, so that threads end together. The
	// largest bounds the time for which a thread cannot be preempted.
	minChunk = 32 << 10
	maxChunk = 1 << 20
	// A long copy tells its caller when this much is left, which takes a tenth of a millisecond or two.
	longCopy = 8 << 20
	lastPart = 2 << 20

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

// cut is a point in a list of moves, and how many bytes are left after it.
type cut struct{ move, offset, left int }

// pool counts the helper goroutines, which all callers share. There are none while nothing is copied.
var pool struct {
	job     atomic.Pointer[job]
	jobs    atomic.Uint64 // how many have begun
	core    atomic.Int32  // of the latest caller
	helpers atomic.Int32
	callers atomic.Int32
}

func copyParallel(moves []Move, total, helpers int, nearlyDone func()) {
	j := &job{moves: moves, cuts: splitChunks(moves, total, helpers+1)}
	helpers = min(helpers, maxThreads()-int(pool.callers.Add(1)))
	defer pool.callers.Add(-1)
	pool.core.Store(currentCore())
	pool.job.Store(j)
	pool.jobs.Add(1)
	for n := pool.helpers.Load(); int(n) < helpers; n = pool.helpers.Load() {
		if pool.helpers.CompareAndSwap(n, n+1) {
			go runHelper()
		}
	}
	if nearlyDone != nil && total >= longCopy {
		for j.cuts[min(int(j.claimed.Load()), len(j.cuts)-1)].left > lastPart && j.copyNext() {
		}
		nearlyDone()
	}
	j.work()
	pool.job.CompareAndSwap(j, nil)
	for spins := 0; int(j.done.Load()) < len(j.cuts)-1; spins++ {
		relax()
		if spins > spinsPerYield {
			spin.Yield()
		}
	}
	fault := j.fault.Load()
	if fault != nil {
		panic(*fault)
	}
}

func splitChunks(moves []Move, left, threads int) []cut {
	at := cut{left: left}
	cuts := append(make([]cut, 0, left/maxChunk+12*threads), at)
	for left > 0 {
		size := min(max(2*left/(2*threads+1), minChunk)&^(minChunk-1), maxChunk, left)
		left -= size
		at.offset += size
		for at.offset > len(moves[at.move].Src) {
			at = cut{move: at.move + 1, offset: at.offset - len(moves[at.move].Src)}
		}
		at.left = left
		cuts = append(cuts, at)
	}
	return cuts
}

// work copies chunks until none is left.
func (j *job) work() {
	for j.copyNext() {
	}
}

// copyNext claims a chunk and copies it, and reports whether there was one.
func (j *job) copyNext() bool {
	i := int(j.claimed.Add(1))
	if i < len(j.cuts) {
		j.copyChunk(j.cuts[i-1], j.cuts[i])
	}
	return i < len(j.cuts)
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
	var spinner spin.Spinner
	var seen uint64
	// A helper ends as soon as the callers need the processors.
	needed := func() bool { return int(pool.callers.Load()+pool.helpers.Load()) > maxThreads() }
	changed := func() bool {
		relax()
		return pool.jobs.Load() != seen || needed()
	}
	for spinner.Poll(poll, changed) && !needed() {
		seen = pool.jobs.Load()
		leaveCore(pool.core.Load())
		if j := pool.job.Load(); j != nil {
			j.work()
		}
	}
}
