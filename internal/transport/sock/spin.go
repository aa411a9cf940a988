package sock

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Waking a sleeping thread costs more than all else in a small pass, above all
// in a virtual machine. So whoever expects a frame polls for it briefly first.
const (
	defaultSpin = 200 * time.Microsecond
	// A yield that lasts this long went to a thread that is computing. A frame
	// that came meanwhile was delayed: had we slept, it would have preempted that.
	slowYield = 2 * time.Millisecond
	// After that, polling pauses for this many times as long.
	slowYieldPause = 10
	// A yield that is over this soon found no other thread. After some of those in a row,
	// each lengthens the time until the next by a step.
	quickYield = time.Microsecond
	aloneAfter = 16
	aloneStep  = 500 * time.Nanosecond
	maxAlone   = 20 * time.Microsecond
)

// spinTime is how long to poll. With one processor, it would keep this process's
// other goroutines from running.
var spinTime = sync.OnceValue(func() time.Duration {
	if d, err := time.ParseDuration(os.Getenv("TENSORFERRY_SPIN")); err == nil {
		return d
	}
	if runtime.GOMAXPROCS(0) == 1 {
		return 0
	}
	return defaultSpin
})

// moment is a reading of the monotonic clock, which costs half as much as a time.Time.
type moment time.Duration

var epoch = time.Now()

func now() moment { return moment(time.Since(epoch)) }

func (m moment) since(earlier moment) time.Duration { return time.Duration(m - earlier) }

// spinner polls. While other threads want its core, it offers that between any two polls.
// The longer that none has taken it, the less often it asks.
type spinner struct {
	notBefore atomic.Int64  // a moment
	alone     time.Duration // how long to poll between two yields
}

// allowed reports whether polling is worth a try. Any goroutine may call it.
func (s *spinner) allowed() bool { return spinTime() > 0 && int64(now()) >= s.notBefore.Load() }

// spin calls poll until it reports true, or it is time to sleep instead.
func (s *spinner) spin(poll func() bool) bool {
	if poll() {
		return true
	}
	start := now()
	yielded := start
	var took time.Duration
	for {
		t := now()
		if t.since(start) >= spinTime() {
			return false
		}
		if t.since(yielded) >= s.alone {
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			yielded = now()
			took = yielded.since(t)
			s.alone = min(s.alone+aloneStep, maxAlone)
			if took > quickYield {
				s.alone = -aloneAfter * aloneStep
			}
		}
		if poll() {
			break
		}
	}
	if took > slowYield {
		s.notBefore.Store(int64(yielded) + int64(min(slowYieldPause*took, time.Second)))
	}
	return true
}

// lateness says how often recent frames came too late for polling to find them.
// Polling for those only takes the core from the threads that make them, such as
// a sender's copy.
type lateness int

const (
	tooLate  lateness = 4
	mostLate lateness = 8
)

// note counts a late frame twice as much as a prompt one.
func (l *lateness) note(waited time.Duration) {
	if waited > spinTime() {
		*l = min(*l+2, mostLate)
	} else {
		*l = max(*l-1, 0)
	}
}

func (l *lateness) allowsSpin() bool { return *l < tooLate }
