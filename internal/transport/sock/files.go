package sock

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// spareFiles is how many descriptors new connections must leave. Those that are
// there need some to be sent segments, and ZeroMQ aborts if it cannot accept.
const spareFiles = 64

// CheckSpareFiles fails if the process has too few descriptors left to take on
// another connection.
func CheckSpareFiles() error {
	limit := int(fileLimit())
	missing := min(spareFiles, limit/2)
	// poll says which numbers are not open. The highest are taken last, so one call is usually enough.
	for top := limit; top > 0 && missing > 0; top -= spareFiles {
		numbers := make([]unix.PollFd, min(spareFiles, top))
		for i := range numbers {
			numbers[i].Fd = int32(top - 1 - i)
		}
		_, err := unix.Poll(numbers, 0)
		for err == unix.EINTR {
			_, err = unix.Poll(numbers, 0)
		}
		for _, number := range numbers {
			if number.Revents&unix.POLLNVAL != 0 {
				missing--
			}
		}
	}
	if missing > 0 {
		return wire.Errorf(wire.Full, "too few file descriptors are left: %s", describeFileLimit())
	}
	return nil
}

func fileLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return limit.Cur
}

func describeFileLimit() string {
	return fmt.Sprintf("the limit on open files, ulimit -n, is %d", fileLimit())
}

// CloseFiles closes the files that came with a frame and were not wanted.
func CloseFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// duplicate returns a copy of a descriptor, which the caller owns.
func duplicate(original syscall.Conn, what string) (copied int, err error) {
	raw, err := original.SyscallConn()
	if err != nil {
		return 0, err
	}
	err = control(raw, func(fd int) (err error) {
		copied, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("copy %s (%s): %w", what, describeFileLimit(), err)
		}
		return nil
	})
	return copied, err
}
