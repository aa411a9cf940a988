package ring

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// headerOf returns the header of a direction. The memory must start on a page.
func headerOf(memory []byte, direction int) *header {
	return &(*[2]header)(unsafe.Pointer(&memory[:headersSize][0]))[direction]
}

// The operations of futex(2) on a word that processes share.
const (
	futexWaitOp = 0
	futexWakeOp = 1
)

// futexWait sleeps while a word has a value, until futexWake or the timeout. It may return early.
// Only the kernel reads the word, so its memory may have been unmapped.
func futexWait(word *atomic.Uint32, value uint32, timeout time.Duration) {
	span := unix.NsecToTimespec(int64(timeout))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX,
		uintptr(unsafe.Pointer(word)), futexWaitOp, uintptr(value), uintptr(unsafe.Pointer(&span)), 0, 0)
}

// rawFutexWait is futexWait without a word to the runtime.
func rawFutexWait(word *atomic.Uint32, value uint32, timeout time.Duration) {
	span := unix.NsecToTimespec(int64(timeout))
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX,
		uintptr(unsafe.Pointer(word)), futexWaitOp, uintptr(value), uintptr(unsafe.Pointer(&span)), 0, 0)
}

func futexWake(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWakeOp, 1)
}
