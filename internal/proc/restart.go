package proc

import (
	"time"

	"github.com/cenkalti/backoff/v5"
)

// FailedForGood is the status of a process that has failed, and must not be started again.
const FailedForGood = 3

const (
	firstDelay = 100 * time.Millisecond
	maxDelay   = 30 * time.Second
	// A process that was ready for this long starts the delays afresh.
	stableTime = time.Minute
	// A service that has never been ready may be killed this often.
	earlyKills = 2
)

// restarts decides what follows the end of each of a service's processes.
type restarts struct {
	proven bool // a process has been ready
	kills  int  // before that
	delays *backoff.ExponentialBackOff
}

// after returns the delay before the next start, or false for none. A process
// that ends with status 0 is finished. One that fails before any was ready would
// fail again, though a signal says less about it.
func (r *restarts) after(exit Exit, wasReady bool, readyFor time.Duration) (time.Duration, bool) {
	r.proven = r.proven || wasReady
	if exit.Status == 0 || exit.Status == FailedForGood {
		return 0, false
	}
	if !r.proven {
		r.kills++
		if exit.Signal == 0 || r.kills > earlyKills {
			return 0, false
		}
	}
	if r.delays == nil || readyFor >= stableTime {
		r.delays = &backoff.ExponentialBackOff{InitialInterval: firstDelay, Multiplier: 2, MaxInterval: maxDelay}
	}
	return r.delays.NextBackOff(), true
}
