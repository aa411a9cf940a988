package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// CreateSpill makes a zeroed segment in an unnamed file in dir. It allocates
// the file's blocks, so that a full disk is an error here, wrapping ENOSPC or
// EDQUOT, and not a SIGBUS later. A copy-on-write file system, such as Btrfs or
// ZFS, may still need new blocks at a later write.
func CreateSpill(dir string, size int64) (*Segment, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	f, err := OpenUnnamed(dir)
	if err != nil {
		return nil, fmt.Errorf("shm: create a spill file: %w", err)
	}
	if err := claimDisk(f, size); err != nil {
		err = fmt.Errorf("shm: create a spill file of %s in %s: %w", byteCount(size), dir, err)
		return nil, errors.Join(err, f.Close())
	}
	return adopt(f, size)
}

// OpenUnnamed makes a file in a directory that has no name, and so goes when it is closed.
func OpenUnnamed(dir string) (*os.File, error) {
	// O_EXCL keeps anyone from linking the file into a directory.
	f, err := os.OpenFile(dir, os.O_RDWR|os.O_EXCL|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EISDIR) {
		return createAndUnlink(dir)
	}
	return f, err
}

func createAndUnlink(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, ".tensorferry-spill-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// claimDisk extends the empty file f to size bytes, all of them allocated.
func claimDisk(f *os.File, size int64) error {
	// Asking first keeps a hopeless attempt from filling the disk for others.
	var fs unix.Statfs_t
	if err := unix.Fstatfs(int(f.Fd()), &fs); err != nil {
		return os.NewSyscallError("fstatfs", err)
	}
	full := func(cause error) error {
		return fmt.Errorf("%w (%s free); free some space or spill to another directory",
			cause, byteCount(int64(fs.Bavail)*int64(fs.Bsize)))
	}
	// A file system without a size, such as an unlimited tmpfs, has no blocks.
	if fs.Blocks > 0 && fs.Bsize > 0 && uint64(size/int64(fs.Bsize)) > fs.Bavail {
		return full(unix.ENOSPC)
	}
	var err error
	if fs.Type == unix.TMPFS_MAGIC {
		err = fill(os.DirFS("/"), size, func(offset, step int64) error { return allocate(f, offset, step) })
	} else {
		err = allocate(f, 0, size)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = writeZeros(f, size)
	}
	if errors.Is(err, unix.ENOSPC) {
		return full(err)
	}
	return err
}

// writeZeros allocates blocks on a file system that lacks fallocate.
func writeZeros(f *os.File, size int64) error {
	zeros := make([]byte, min(size, 1<<20))
	for offset := int64(0); offset < size; offset += int64(len(zeros)) {
		if _, err := f.WriteAt(zeros[:min(int64(len(zeros)), size-offset)], offset); err != nil {
			return err
		}
	}
	// A network file system reports a full disk only when it flushes.
	return f.Sync()
}
