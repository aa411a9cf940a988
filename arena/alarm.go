package arena

import (
	"math"
	"sync"
	"time"
)

// An alarm calls a function under a lock after a delay. Its methods need that
// same lock. Unlike a bare timer, it never rings after stop or for an earlier
// setting.
type alarm struct {
	timer *time.Timer
	armed bool
	due   time.Time
}

func (al *alarm) init(mu *sync.Mutex, ring func()) {
	al.timer = time.AfterFunc(math.MaxInt64, func() {
		mu.Lock()
		defer mu.Unlock()
		if al.armed && !time.Now().Before(al.due) {
			al.armed = false
			ring()
		}
	})
	al.timer.Stop()
}

func (al *alarm) set(delay time.Duration) {
	al.armed = true
	al.due = time.Now().Add(delay)
	al.timer.Reset(delay)
}

func (al *alarm) stop() {
	if al.armed {
		al.armed = false
		al.timer.Stop()
	}
}
