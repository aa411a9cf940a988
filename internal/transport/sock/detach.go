package sock

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Detach takes the socket out of the runtime's poller, where each frame that
// arrives would wake a thread even while another is polling for it. Nothing may
// be reading or writing. From then on, a Read that has to wait blocks a thread.
func (c *Conn) Detach() error {
	c.closeMu.Lock()
	defer c.closeMu.Unlock()
	fd, err := duplicate(c.socket, "a socket")
	if err != nil {
		return err
	}
	// NewFile leaves a descriptor out of the poller if it blocks at that moment.
	_ = unix.SetNonblock(fd, false)
	file := os.NewFile(uintptr(fd), "socket")
	_ = unix.SetNonblock(fd, true)
	raw, _ := file.SyscallConn() // fails only for a nil file
	_ = c.socket.Close()
	c.socket = file
	c.reader.raw = newDetached(raw)
	c.writer.raw = newDetached(raw)
	return nil
}

// detached waits for a socket in poll(2). It serves one call at a time, and keeps
// that call's arguments so as to make no closure.
type detached struct {
	syscall.RawConn
	try    func(uintptr) bool
	events int16
	loop   func(uintptr)
}

func newDetached(raw syscall.RawConn) *detached {
	d := &detached{RawConn: raw}
	d.loop = func(fd uintptr) {
		for !d.try(fd) {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: d.events}}, -1)
		}
	}
	return d
}

func (d *detached) Read(try func(uintptr) bool) error  { return d.await(try, unix.POLLIN) }
func (d *detached) Write(try func(uintptr) bool) error { return d.await(try, unix.POLLOUT) }

func (d *detached) await(try func(uintptr) bool, events int16) error {
	d.try = try
	d.events = events
	return d.Control(d.loop)
}
