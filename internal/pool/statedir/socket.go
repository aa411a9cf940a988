package statedir

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// socket names a socket through the folder's descriptor, since a path may be too long for an address.
func socket(folder *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), name)
}

// Listen makes a socket that serves only this user, and root. Close it before Release.
func (d *Dir) Listen(name string) (net.Listener, error) {
	_ = os.Remove(d.Path(name))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket(d.folder, name)})
	if err != nil {
		return nil, fmt.Errorf("a socket in the state folder: %w", err)
	}
	return ownListener{listener}, nil
}

type ownListener struct{ *net.UnixListener }

func (l ownListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		var cred *unix.Ucred
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				cred, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
			})
		}
		if cred != nil && (cred.Uid == 0 || int(cred.Uid) == os.Geteuid()) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

// Dial connects to a socket in a state folder. It waits for that as long as grace.
func Dial(ctx context.Context, path, name string, grace time.Duration) (net.Conn, error) {
	start := time.Now()
	for {
		conn, err := dial(path, name)
		if err == nil || ctx.Err() != nil || time.Since(start) > grace {
			return conn, err
		}
		time.Sleep(20 * time.Millisecond)
	}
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
