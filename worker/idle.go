package worker

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/wait"
)

// keepEntries is how long the entries of caches that nobody uses keep a worker from being idle.
const keepEntries = time.Hour

// idleExit closes a worker's Done once the worker has been idle for the limit.
type idleExit struct {
	w     *Worker
	limit time.Duration
}

func (e idleExit) watch() {
	c := &e.w.clients
	c.mu.Lock()
	c.lastBusy = time.Now()
	c.mu.Unlock()
	poll := min(max(e.limit/20, time.Millisecond), time.Second)
	for wait.Sleep(e.w.ended, poll) {
		if e.try() {
			return
		}
	}
}

// try ends the worker if its time has come, and reports whether it did.
func (e idleExit) try() bool {
	w := e.w
	c := &w.clients
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.count > 0 || !w.core.Idle() || w.caches.UsedWithin(keepEntries) {
		c.lastBusy = time.Now()
		return false
	}
	if time.Since(c.lastBusy) < e.limit || !w.core.DrainIfIdle() {
		return false
	}
	c.exiting = true
	w.log.Info("idle, so exiting", "after", e.limit)
	w.end(nil)
	return true
}
