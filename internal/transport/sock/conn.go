// Package sock carries frames and file descriptors over a Unix socket.
//
// Each frame follows a header: its length as a little-endian uint32, and one
// byte for the number of descriptors it takes. The kernel does not keep
// descriptors with frames, so they are sent with the frame's first byte, queued
// as they arrive and handed out by that count.
//
// After its greeting, a connection may move the same bytes to rings in shared memory.
// The socket then carries only descriptors, its EOF, and bytes that wake a sleeping reader.
package sock

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const headerSize = 5

// Conn is a framed connection. One goroutine may read it; any may write.
type Conn struct {
	reader
	writer
	socket socket

	closeMu    sync.Mutex
	closed     context.Context
	markClosed context.CancelFunc
}

// socket is a *net.UnixConn, or once detached, an *os.File.
type socket interface {
	io.Closer
	syscall.Conn
	SetReadDeadline(time.Time) error
}

// New takes ownership of conn. It refuses another Unix user's process.
func New(conn *net.UnixConn) (*Conn, error) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = checkUser(raw)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	c := &Conn{socket: conn}
	c.closed, c.markClosed = context.WithCancel(context.Background())
	c.reader.init(raw)
	c.writer.init(raw)
	return c, nil
}

// control makes a system call on a descriptor, which cannot be closed meanwhile.
func control(raw syscall.RawConn, call func(fd int) error) error {
	var callErr error
	err := raw.Control(func(fd uintptr) { callErr = call(int(fd)) })
	return cmp.Or(err, callErr)
}

func checkUser(raw syscall.RawConn) error {
	return control(raw, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil && int(cred.Uid) != os.Geteuid() {
			return fmt.Errorf("the other end runs as user %d, and this process as user %d", cred.Uid, os.Geteuid())
		}
		return os.NewSyscallError("getsockopt SO_PEERCRED", err)
	})
}

// Close closes the socket, drops what is unsent and wakes a blocked Read. It
// may be called twice, and from any goroutine.
func (c *Conn) Close() {
	c.closeMu.Lock()
	defer c.closeMu.Unlock()
	if c.closed.Err() != nil {
		return
	}
	c.markClosed()
	shutdown(c.reader.raw, unix.SHUT_RDWR) // it wakes those who wait outside the runtime's poller
	_ = c.socket.Close()
	c.fail()
	c.closeFiles()
	if c.reader.rings != nil {
		c.reader.rings.Close()
	}
}

func shutdown(raw syscall.RawConn, how int) {
	_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), how) })
}

// poll reports whether, within timeout, a socket has one of the events or has ended.
func poll(raw syscall.RawConn, events int16, timeout time.Duration) bool {
	var n int
	err := raw.Control(func(fd uintptr) {
		n, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, int(timeout.Milliseconds()))
	})
	return err != nil || n > 0
}
