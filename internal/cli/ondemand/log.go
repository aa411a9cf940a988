package ondemand

import (
	"bytes"
	"context"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/wait"
)

// maxLog bounds a log, which is often on a file system in memory.
const maxLog = 256 << 10

// Log writes to a file that is open for reading and appending, and drops the oldest lines when
// it is full. It stays one file, since that is also the worker's standard error and the starters' lock.
type Log struct{ File *os.File }

func (l Log) Write(line []byte) (int, error) {
	l.trim(maxLog - int64(len(line)))
	return l.File.Write(line)
}

// trim keeps only the latest lines if the file is larger than limit, and returns the file's size.
func (l Log) trim(limit int64) int64 {
	info, err := l.File.Stat()
	if err != nil {
		return 0
	}
	size := info.Size()
	if size <= limit {
		return size
	}
	tail := make([]byte, min(size, maxLog/4))
	read, _ := l.File.ReadAt(tail, size-int64(len(tail)))
	_, lines, _ := bytes.Cut(tail[:read], []byte("\n"))
	if l.File.Truncate(0) != nil {
		return size
	}
	written, _ := l.File.Write(lines)
	return int64(written)
}

// lock waits for the lock on a file, which lasts until the caller closes the file or dies.
func lock(ctx context.Context, path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	for {
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return file, nil
		}
		if err == unix.EWOULDBLOCK {
			wait.Sleep(ctx, poll)
			err = ctx.Err()
		}
		if err != nil {
			_ = file.Close()
			return nil, err
		}
	}
}
