package statedir

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sys/unix"
)

// socket names a socket through the folder's descriptor, since a path may be too long for an address.
func socket(folder *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), name)
}

// Listen makes a socket in the folder. It accepts only this user and root. Close it before Release.
func (d *Dir) Listen(name string) (net.Listener, error) {
	_ = os.Remove(d.Path(name))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket(d.folder, name)})
	if err != nil {
		return nil, fmt.Errorf("a socket in the state folder: %w", err)
	}
	return ownerListener{listener}, nil
}

type ownerListener struct{ net.Listener }

func (l ownerListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || fromOwner(conn) {
			return conn, err
		}
		_ = conn.Close()
	}
}

func fromOwner(conn net.Conn) bool {
	var cred *unix.Ucred
	if raw, err := conn.(*net.UnixConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { cred, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	return cred != nil && (cred.Uid == 0 || int(cred.Uid) == os.Geteuid())
}

// Dial connects to a socket in a state folder. It waits for that as long as grace, which must be positive.
func Dial(ctx context.Context, path, name string, grace time.Duration) (net.Conn, error) {
	return backoff.Retry(ctx, func() (net.Conn, error) { return dial(path, name) },
		backoff.WithBackOff(backoff.NewConstantBackOff(20*time.Millisecond)), backoff.WithMaxElapsedTime(grace))
}

func dial(path, name string) (net.Conn, error) {
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = folder.Close() }()
	conn, err := net.Dial("unix", socket(folder, name))
	return conn, errors.Unwrap(err) // the path in /proc would mean nothing to a user
}
