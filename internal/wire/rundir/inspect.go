package rundir

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DefaultPath returns the path that Open starts from when it is given none.
func DefaultPath() string {
	path, _ := locate("")
	return path
}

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

// Leftovers lists the files of workers that have died.
func (d *Dir) Leftovers() (files []string) {
	entries, _ := os.ReadDir(d.path)
	for _, entry := range entries {
		suffix := filepath.Ext(entry.Name())
		if !slices.Contains([]string{lockSuffix, socketSuffix, zmqSuffix}, suffix) {
			continue
		}
		if _, held := d.Holder(strings.TrimSuffix(entry.Name(), suffix)); !held {
			files = append(files, entry.Name())
		}
	}
	return files
}
