package soak

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// cleanerRole is the process that removes the soak's folder, however the soak ends.
const cleanerRole = "cleaner"

// folder has all the files of a soak.
type folder string

func (f folder) path(name ...any) string { return filepath.Join(string(f), fmt.Sprint(name...)) }

func (f folder) journal() string { return f.path("journal") }

func (f folder) spill() string { return f.path("spill") }

func (f folder) runtime(host int) string { return f.path("host", host) }

func (f folder) config(worker string) string { return f.path(worker, ".yaml") }

// openJournal makes the journal, and opens both its ends.
func (f folder) openJournal() (entries, journal *os.File, err error) {
	if err := unix.Mkfifo(f.journal(), 0o600); err != nil {
		return nil, nil, err
	}
	entries, err = os.OpenFile(f.journal(), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	journal, err = os.OpenFile(f.journal(), os.O_WRONLY, 0)
	if err != nil {
		return nil, nil, errors.Join(err, entries.Close())
	}
	return entries, journal, nil
}

// startCleaner starts the cleaner, which this process's death does not end.
func (f folder) startCleaner(program string, entries *os.File) (*exec.Cmd, error) {
	cmd := exec.Command(program, "bench", PlayCommand, cleanerRole, string(f))
	cmd.Stdin = entries
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd, cmd.Start()
}

// clean is the cleaner. Its standard input is the journal, of which every other process is a
// writer. It reads nothing, and removes the folder once the last of them has gone.
func (f folder) clean() error {
	input, errInput := os.Stdin.Stat()
	journal, errJournal := os.Stat(f.journal())
	if err := cmp.Or(errInput, errJournal); err != nil {
		return err
	} else if !os.SameFile(input, journal) {
		return fmt.Errorf("%s is not the folder of this soak", f)
	}
	for {
		if _, err := unix.Poll([]unix.PollFd{{Fd: 0}}, -1); err != unix.EINTR {
			return cmp.Or(err, os.RemoveAll(string(f)))
		}
	}
}
