package sock

import (
	"os"
	"runtime"
	"sync"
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

// spinner polls, and offers its core to other threads between polls.
type spinner struct {
	notBefore time.Time
}

// spin calls poll until it reports true, or it is time to sleep instead.
func (s *spinner) spin(poll func() bool) bool {
	start := time.Now()
	last := start
	var took time.Duration
	for !poll() {
		if last.Sub(start) >= spinTime() || last.Before(s.notBefore) {
			return false
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		now := time.Now()
		took = now.Sub(last)
		last = now
	}
	if took > slowYield {
		s.notBefore = last.Add(min(slowYieldPause*took, time.Second))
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
