// Package spin polls for something that is about to happen. Waking a sleeping thread costs
// more than all else in a small pass, above all in a virtual machine.
//
// Polling gives way to other threads. While any wants the core, a spinner offers it between
// two polls. The longer that none has taken it, the less often the spinner asks, so on
// a machine with cores to spare, a short wait makes no system call.
package spin

import (
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	defaultTime = 200 * time.Microsecond
	// While other threads want the core, polling lasts only one part in so many of that.
	crowdedShare = 4

	// A yield that is over this soon found no other thread. After some of those in a row,
	// each lengthens the time until the next by a step.
	quickYield = 2 * time.Microsecond
	aloneAfter = 1000
	aloneStep  = 500 * time.Nanosecond
	maxAlone   = 20 * time.Microsecond

	// A yield that lasts this long went to a thread that computes. Polling beside one does harm: a frame
	// waits for that thread, whereas it would have woken a sleeper. And the scheduler makes up for the
	// time by running the spinner for as long, whatever it yields, if the two are in different groups.
	slowYield = 70 * time.Microsecond
	// Polling pauses once slow yields have taken more than one part in so many of the time, and then this much more.
	slowShare = 5
	slowBurst = 3 * time.Millisecond
	// A pause is twice as long as the last, unless polling has gone well for so many waits.
	firstPause   = 5 * time.Millisecond
	longestPause = 320 * time.Millisecond
	goodWaits    = 2000
)

// Time is how long to poll for a frame. With one processor, polling would keep this process's
// other goroutines from running.
var Time = sync.OnceValue(func() time.Duration {
	if d, err := time.ParseDuration(os.Getenv("TENSORFERRY_SPIN")); err == nil {
		return d
	}
	if runtime.GOMAXPROCS(0) == 1 {
		return 0
	}
	return defaultTime
})

// Moment is a reading of the monotonic clock, which costs half as much as a time.Time.
type Moment time.Duration

var epoch = time.Now()

// Now reads the clock.
func Now() Moment { return Moment(time.Since(epoch)) }

// Since returns the time that has passed since an earlier moment.
func (m Moment) Since(earlier Moment) time.Duration { return time.Duration(m - earlier) }

// Spinner remembers how polling has gone. The zero value is ready. One goroutine may poll with it at a time.
type Spinner struct {
	notBefore Moment
	alone     time.Duration // how long to poll between two yields; negative while others want the core

	lost   time.Duration // to slow yields, beyond their share
	lostAt Moment
	pause  time.Duration
	waits  int // since that
}

// Try polls for a frame, unless that has lately done harm, and reports whether it came.
func (s *Spinner) Try(found func() bool) bool {
	limit := Time()
	if s.alone < 0 {
		limit /= crowdedShare
	}
	return limit > 0 && Now() >= s.notBefore && s.Poll(limit, found)
}

// Poll calls found until it reports true, or for as long as the limit.
func (s *Spinner) Poll(limit time.Duration, found func() bool) bool {
	s.waits++
	if found() {
		return true
	}
	start := Now()
	yielded := start
	for t := start; t.Since(start) < limit; t = Now() {
		if t.Since(yielded) >= s.alone {
			Yield()
			yielded = Now()
			s.noteYield(yielded, yielded.Since(t))
		}
		if found() {
			return true
		}
	}
	return false
}

func (s *Spinner) noteYield(end Moment, took time.Duration) {
	if took <= quickYield {
		s.alone = min(s.alone+aloneStep, maxAlone)
		return
	}
	s.alone = -aloneAfter * aloneStep
	if took <= slowYield {
		return
	}
	s.lost = max(s.lost-(end.Since(s.lostAt)-took)/slowShare, 0) + took
	s.lostAt = end
	if s.lost <= slowBurst {
		return
	}
	if s.waits > goodWaits {
		s.pause = 0
	}
	s.pause = min(max(2*s.pause, firstPause), longestPause)
	s.notBefore = end + Moment(s.pause)
	s.waits = 0
}

// Yield offers the core to any thread that wants it, in this process or another.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
