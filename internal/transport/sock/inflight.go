package sock

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// inFlightRetry is the pause after ETOOMANYREFS: the user has more descriptors in sockets, sent and not yet
// received, than ulimit -n. Any of the user's processes may be the cause, and nothing signals its end.
const inFlightRetry = 10 * time.Millisecond

var waitingFiles atomic.Int32

// WaitingFiles counts the connections whose frames wait because the kernel takes no more descriptors.
func WaitingFiles() int { return int(waitingFiles.Load()) }

// writeLater keeps the writer's role, and so the order of frames, until the kernel takes the next descriptor.
func (w *writer) writeLater() {
	waitingFiles.Add(1)
	w.wait = false
	for stuckAt := w.sent; w.sent == stuckAt && w.err == unix.ETOOMANYREFS; {
		time.Sleep(inFlightRetry)
		w.err = nil
		_ = w.raw.Write(w.send) // write meets any failure again
	}
	waitingFiles.Add(-1)
	w.write(true)
}
