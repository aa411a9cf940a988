package cpu

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// currentCore returns the processor that the calling thread runs on.
func currentCore() int32 {
	var core int32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	return core
}

// leaveCore moves the calling thread to another processor, if it is on the given one. The thread
// may then run wherever it could before.
//
// The scheduler takes a thread that polls for as busy as one that copies. So it is content with two
// copying threads on one core and two that poll for their result on another, which halves the copy's speed.
func leaveCore(core int32) {
	if currentCore() != core {
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	others := allowed
	others.Clear(int(core))
	if unix.SchedSetaffinity(0, &others) == nil {
		_ = unix.SchedSetaffinity(0, &allowed)
	}
}
