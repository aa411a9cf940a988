package sock

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ready returns how many of an epoll set's events it has filled in. A signal ends a wait early.
// The runtime is not told of the call, so only spin.Block may give it a timeout.
func ready(epoll int, events []unix.EpollEvent, timeout time.Duration) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll),
		uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(timeout.Milliseconds()), 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// wake makes the other end's socket readable. If that fails, the socket is readable already or has ended.
// The call never waits, but the thread that it wakes may take the core, and the runtime need not react to that.
func wake(fd uintptr) {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&wakeUp[0])), 1, unix.MSG_NOSIGNAL, 0, 0)
}
