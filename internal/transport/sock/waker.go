package sock

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// waker lets a goroutine sleep in the runtime's poller until a descriptor that is
// not in that poller is readable. Unless it is armed, arrivals wake no thread.
// It fires once for each arming.
type waker struct {
	file   *os.File // an epoll set of the one descriptor
	raw    syscall.RawConn
	listen func(uintptr)
}

func newEpoll() (int, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return 0, fmt.Errorf("epoll_create1 (%s): %w", describeFileLimit(), err)
	}
	return fd, nil
}

func newWaker(target int) (*waker, error) {
	fd, err := newEpoll()
	if err != nil {
		return nil, err
	}
	_ = unix.SetNonblock(fd, true) // so that NewFile puts it in the runtime's poller
	w := &waker{listen: func(fd uintptr) {
		once := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT}
		_ = unix.EpollCtl(int(fd), unix.EPOLL_CTL_MOD, target, &once)
	}}
	w.file = os.NewFile(uintptr(fd), "epoll")
	w.raw, _ = w.file.SyscallConn()
	if err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, target, &unix.EpollEvent{Events: unix.EPOLLONESHOT}); err != nil {
		w.close()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return w, nil
}

// arm fails only once the waker or its target is closed.
func (w *waker) arm() { _ = w.raw.Control(w.listen) }

// wait sleeps until the waker fires, or fails once it is closed.
func (w *waker) wait() error { return w.raw.Read(fired) }

func fired(fd uintptr) bool {
	var events [1]unix.EpollEvent
	return ready(int(fd), events[:], 0) > 0
}

func (w *waker) close() { _ = w.file.Close() }
