package sock

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// bell lets a goroutine sleep in the runtime's poller until a descriptor that is
// not in that poller is readable. Unless it is armed, arrivals wake no thread.
// It rings once for each arming.
type bell struct {
	file    *os.File // an epoll set of the one descriptor
	raw     syscall.RawConn
	on, off func(uintptr)
}

func newEpoll() (int, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return 0, fmt.Errorf("epoll_create1 (%s): %w", describeFileLimit(), err)
	}
	return fd, nil
}

func newBell(target int) (*bell, error) {
	fd, err := newEpoll()
	if err != nil {
		return nil, err
	}
	_ = unix.SetNonblock(fd, true) // so that NewFile puts it in the runtime's poller
	b := &bell{file: os.NewFile(uintptr(fd), "epoll"), on: listenFor(target, unix.EPOLLIN), off: listenFor(target, 0)}
	b.raw, _ = b.file.SyscallConn()
	if err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, target, &unix.EpollEvent{Events: unix.EPOLLONESHOT}); err != nil {
		b.close()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return b, nil
}

func (b *bell) arm(on bool) {
	// It fails only once the bell or its target is closed.
	if on {
		_ = b.raw.Control(b.on)
	} else {
		_ = b.raw.Control(b.off)
	}
}

func listenFor(target int, events uint32) func(uintptr) {
	return func(fd uintptr) {
		_ = unix.EpollCtl(int(fd), unix.EPOLL_CTL_MOD, target, &unix.EpollEvent{Events: events | unix.EPOLLONESHOT})
	}
}

// wait sleeps until the bell rings, or fails once it is closed.
func (b *bell) wait() error { return b.raw.Read(rang) }

func rang(fd uintptr) bool {
	var events [1]unix.EpollEvent
	return ready(int(fd), events[:]) > 0
}

func (b *bell) close() { _ = b.file.Close() }

// ready returns how many of an epoll set's events it has filled in, without waiting.
func ready(epoll int, events []unix.EpollEvent) int {
	for {
		if n, err := unix.EpollWait(epoll, events, 0); err != unix.EINTR {
			return max(n, 0)
		}
	}
}
