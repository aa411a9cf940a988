package rundir

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// A killed worker keeps its lock until the kernel has torn down its memory,
// which takes a while for a large arena. One that still answers is not dying.
const (
	lockTimeout = 5 * time.Second
	lockPoll    = 20 * time.Millisecond
)

// Claim is a worker's exclusive right to its name.
type Claim struct {
	// Listener accepts connections to the worker.
	Listener *net.UnixListener

	dir  *Dir
	name string
	lock *os.File
}

// Claim takes a worker's name, clears what an earlier life left, and listens.
// If a live worker has the name, it fails as wire.Busy and touches nothing.
// Before it refuses, it asks alive whether the holder of the name still answers.
func (d *Dir) Claim(name string, alive func() bool) (*Claim, error) {
	lock, err := d.lock(name, alive)
	if err != nil {
		return nil, err
	}
	c := &Claim{dir: d, name: name, lock: lock}
	err = lock.Truncate(0)
	if err == nil {
		_, err = fmt.Fprintln(lock, os.Getpid())
	}
	if err == nil {
		err = errors.Join(d.remove(name+socketSuffix), d.remove(name+zmqSuffix), d.remove(name+poolSuffix))
	}
	if err == nil {
		c.Listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: d.address(name + socketSuffix), Net: "unix"})
	}
	if err != nil {
		c.Release()
		return nil, err
	}
	return c, nil
}

func (d *Dir) lock(name string, alive func() bool) (*os.File, error) {
	path := filepath.Join(d.path, name+lockSuffix)
	deadline := time.Now().Add(lockTimeout)
	for {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil && isAt(file, path) {
			return file, nil
		}
		pid := readPID(file)
		_ = file.Close()
		switch {
		case err == nil || err == unix.EINTR: // its last holder removed the file
		case err != unix.EWOULDBLOCK:
			return nil, fmt.Errorf("lock %s: %w", path, err)
		case time.Now().After(deadline) || alive():
			return nil, wire.Errorf(wire.Busy, "worker %q is already running in %s (pid %s)", name, d.path, pid)
		default:
			time.Sleep(lockPoll)
		}
	}
}

func isAt(file *os.File, path string) bool {
	held, _ := file.Stat()
	named, _ := os.Stat(path)
	return os.SameFile(held, named) // false if either is missing
}

// Release stops listening, removes the worker's files and frees its name.
func (c *Claim) Release() {
	if c.Listener != nil {
		_ = c.Listener.Close()
	}
	for _, suffix := range []string{zmqSuffix, poolSuffix, lockSuffix} {
		_ = c.dir.remove(c.name + suffix)
	}
	_ = c.lock.Close()
}

// Holder reports whether a process has claimed a worker's name, and the id that
// it wrote down, which is one of its own PID namespace. A Claim that finds the lock
// taken by this check tries again.
func (d *Dir) Holder(worker string) (pid int, held bool) {
	file, err := os.OpenFile(filepath.Join(d.path, worker+lockSuffix), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0, false
	}
	defer func() { _ = file.Close() }()
	if unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != unix.EWOULDBLOCK {
		return 0, false
	}
	pid, _ = strconv.Atoi(readPID(file))
	return pid, true
}

// Running reports whether a process has claimed a worker's name.
func (d *Dir) Running(worker string) bool {
	_, held := d.Holder(worker)
	return held
}

func readPID(lock *os.File) string {
	text, _ := io.ReadAll(io.LimitReader(lock, 20))
	return strings.TrimSpace(string(text))
}
