// Package rundir finds the runtime directory, where the workers of one host
// keep their sockets, and claims names in it.
//
// A worker named w owns w.lock, w.sock and w.zmq, and in a pool w.pool. The kernel
// drops the lock when the worker dies, so whoever holds it may remove the others.
package rundir

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Dir is an open runtime directory, private to this Unix user.
type Dir struct {
	path string
	file *os.File
}

// Open opens the runtime directory, making it if need be. An empty path means
// $TENSORFERRY_DIR, else $XDG_RUNTIME_DIR/tensorferry, else a folder for this
// user in the temporary directory.
//
// A directory that root owns for everyone's use, such as a mounted volume, is
// not used itself: each user gets a private folder in it. The same goes for one
// that is open to others and not empty, such as /run or a home directory, which
// making it private would take from them.
func Open(path string) (*Dir, error) {
	path, chosen := locate(path)
	d, err := open(path, chosen)
	if err != nil {
		return nil, fmt.Errorf("runtime directory: %w", err)
	}
	return d, nil
}

// locate also reports whether the user chose the path, and so may mean a
// symbolic link. One in the temporary directory could be anyone's.
func locate(path string) (_ string, chosen bool) {
	if dir := cmp.Or(path, os.Getenv("TENSORFERRY_DIR")); dir != "" {
		return dir, true
	}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); dir != "" {
		return filepath.Join(dir, "tensorferry"), true
	}
	return filepath.Join(os.TempDir(), userFolder()), false
}

func userFolder() string { return fmt.Sprintf("tensorferry-%d", os.Geteuid()) }

func open(path string, chosen bool) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	flags := os.O_RDONLY | unix.O_DIRECTORY
	if !chosen {
		flags |= unix.O_NOFOLLOW
	}
	file, err := os.OpenFile(path, flags, 0)
	if err != nil {
		return nil, err
	}
	// Look inside first: whoever takes an empty directory makes it private and
	// only then fills it.
	names, _ := file.Readdirnames(1)
	info, err := file.Stat()
	if err == nil {
		owner := int(info.Sys().(*syscall.Stat_t).Uid)
		volume := owner == 0 && (os.Geteuid() != 0 || info.Mode()&0o022 != 0)
		inUse := owner == os.Geteuid() && len(names) > 0 && info.Mode()&0o077 != 0
		switch {
		case chosen && (volume || inUse):
			_ = file.Close()
			return open(filepath.Join(path, userFolder()), false)
		case owner != os.Geteuid():
			err = fmt.Errorf("%s belongs to user %d, not to user %d; set TENSORFERRY_DIR to a folder of your own",
				path, owner, os.Geteuid())
		case info.Mode().Perm() != 0o700:
			err = file.Chmod(0o700)
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &Dir{path, file}, nil
}

// Path returns the directory's absolute path.
func (d *Dir) Path() string { return d.path }

// Close closes the directory. Addresses from it are then no longer valid.
func (d *Dir) Close() { _ = d.file.Close() }

// The files of a worker.
const (
	lockSuffix   = ".lock"
	socketSuffix = ".sock"
	zmqSuffix    = ".zmq"
	poolSuffix   = ".pool"
)

// address names a socket in the directory, through its descriptor if the path
// is too long for a socket's address.
func (d *Dir) address(file string) string {
	if path := filepath.Join(d.path, file); len(path) < len(unix.RawSockaddrUnix{}.Path) {
		return path
	}
	return fmt.Sprintf("/proc/self/fd/%d/%s", d.file.Fd(), file)
}

// Endpoint returns the ZeroMQ endpoint of the named worker.
func (d *Dir) Endpoint(worker string) string {
	return "ipc://" + d.address(worker+zmqSuffix)
}

// PoolSocket returns the path of the socket to which the named worker passes other hosts' ZeroMQ connections.
func (d *Dir) PoolSocket(worker string) string { return d.address(worker + poolSuffix) }

// Workers lists the workers that have a socket here, alive or not.
func (d *Dir) Workers() []string {
	entries, _ := os.ReadDir(d.path)
	var names []string
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), socketSuffix); ok {
			names = append(names, name)
		}
	}
	return names
}

func (d *Dir) remove(file string) error {
	if err := os.Remove(filepath.Join(d.path, file)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
