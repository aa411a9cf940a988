package rundir

import (
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Holder reports whether a process has claimed a worker's name, and the id that
// it wrote down, which is one of its own PID namespace. A claim that meets this
// look at the lock tries again.
func (d *Dir) Holder(worker string) (pid int, held bool) {
	file, err := os.OpenFile(filepath.Join(d.path, worker+lockSuffix), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0, false
	}
	defer func() { _ = file.Close() }()
	if unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != unix.EWOULDBLOCK {
		return 0, false
	}
	text, _ := io.ReadAll(io.LimitReader(file, 20))
	pid, _ = strconv.Atoi(strings.TrimSpace(string(text)))
	return pid, true
}
