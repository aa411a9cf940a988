// Package statedir is the private folder in which a coordinator or a worker keeps what must last.
package statedir

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Dir is a state folder that this process alone uses.
type Dir struct{ folder *os.File }

// Claim makes the folder if need be, and locks it.
func Claim(path string) (*Dir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("the state folder: %w", err)
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("the state folder: %w", err)
	}
	if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		_ = folder.Close()
		return nil, fmt.Errorf("another process uses the state folder %s", path)
	}
	return &Dir{folder}, nil
}

// Release unlocks the folder.
func (d *Dir) Release() { _ = d.folder.Close() }

// Path returns the path of a file in the folder.
func (d *Dir) Path(name string) string { return filepath.Join(d.folder.Name(), name) }

// Read reads a file.
func (d *Dir) Read(name string) ([]byte, error) { return os.ReadFile(d.Path(name)) }

// Write replaces a file whole and durably, with mode 0600.
func (d *Dir) Write(name string, content []byte) error {
	file, err := os.CreateTemp(d.folder.Name(), "."+name)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), d.Path(name)); err != nil {
		return err
	}
	return d.folder.Sync()
}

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
			_ = raw.Control(func(fd uintptr) { cred, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
		}
		if cred != nil && (cred.Uid == 0 || int(cred.Uid) == os.Geteuid()) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

// Dial connects to a socket in a state folder. It waits for that as long as grace.
func Dial(ctx context.Context, path, name string, grace time.Duration) (net.Conn, error) {
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		folder, err := os.Open(path)
		if err == nil {
			var conn net.Conn
			conn, err = net.Dial("unix", socket(folder, name))
			_ = folder.Close()
			if err == nil {
				return conn, nil
			}
			err = errors.Unwrap(err)
		}
		if ctx.Err() != nil || time.Since(start) > grace {
			return nil, err
		}
	}
}
