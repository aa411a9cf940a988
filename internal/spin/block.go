package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// BlockFor is how long Block's caller may sleep.
const BlockFor = 2 * time.Millisecond

var (
	blocked    atomic.Int32
	maxBlocked = sync.OnceValue(func() int32 { return int32(runtime.GOMAXPROCS(0) / 2) })
)

// Block is the step between polling and leaving a wait to the runtime. It calls sleep, which may make raw
// system calls for up to BlockFor, unless too many goroutines do so already. The kernel then wakes that very
// thread, in a third of the time that the runtime's poller and scheduler take.
//
// To the runtime such a thread is computing, and keeps its processor. A system call that told the runtime
// would have its monitor wake every few microseconds, to see whether to take the processor away.
func Block(sleep func()) {
	if blocked.Add(1) <= maxBlocked() {
		sleep()
	}
	blocked.Add(-1)
}
