package shm

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"
)

// populateStep bounds one madvise call. The kernel holds the process's
// address-space lock throughout, which stalls every thread that maps memory.
const populateStep = 4 << 20

// A Mapping is a receiver's view of a segment.
type Mapping struct {
	bytes mmap.MMap
}

// Map maps the first size bytes of a segment's file. The file stays the
// caller's, who may close it at once.
//
// A writable mapping is hidden from forked children and, if the segment is in
// memory, has its page tables filled so that the first copy takes no faults.
// Any other mapping is filled as it is touched.
func Map(f *os.File, size int64, writable bool) (*Mapping, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, fmt.Errorf("shm: map a segment: %w", err)
	}
	if info.Size() < size {
		return nil, fmt.Errorf("shm: cannot map %d bytes of a file that has %d", size, info.Size())
	}
	m, err := mapFile(f, size, writable)
	if err != nil {
		return nil, err
	}
	if writable && inMemory(f) {
		// On shared memory a read fault installs writable entries, several at a
		// time: three times as fast as populating for writing, and the first
		// copy is no slower. The owner has committed the pages, so a failure
		// costs only speed.
		if errors.Is(populate(m.bytes, unix.MADV_POPULATE_READ), unix.EINVAL) {
			touch(m.bytes)
		}
	}
	return m, nil
}

func mapFile(f *os.File, size int64, writable bool) (*Mapping, error) {
	prot := mmap.RDONLY
	if writable {
		prot = mmap.RDWR
	}
	b, err := mmap.MapRegion(f, int(size), prot, 0, 0)
	if err != nil {
		return nil, fmt.Errorf("shm: map a segment of %s: %w", byteCount(size), err)
	}
	if writable {
		if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
			return nil, errors.Join(fmt.Errorf("shm: hide a segment from forks: %w", err), b.Unmap())
		}
	}
	return &Mapping{bytes: b}, nil
}

// Bytes returns the mapped memory, which is valid until Close.
func (m *Mapping) Bytes() []byte { return m.bytes }

// Close unmaps the memory. It must not run concurrently with a use of the
// bytes. A second call does nothing.
func (m *Mapping) Close() error {
	if m.bytes == nil {
		return nil
	}
	if err := m.bytes.Unmap(); err != nil {
		return fmt.Errorf("shm: unmap a segment: %w", err)
	}
	return nil
}

func inMemory(f *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(f.Fd()), &fs) == nil && fs.Type == unix.TMPFS_MAGIC
}

// populate faults b in without changing it. Before Linux 5.14 it fails with
// EINVAL.
func populate(b []byte, advice int) error {
	for step := range slices.Chunk(b, populateStep) {
		if err := ignoringEINTR(func() error { return unix.Madvise(step, advice) }); err != nil {
			return os.NewSyscallError("madvise", err)
		}
	}
	return nil
}

// commit backs every page of b, which maps the new and unshared file f from offset.
func commit(f *os.File, offset int64, b []byte) error {
	if err := populate(b, unix.MADV_POPULATE_WRITE); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return commitByTouch(f, offset, b)
}

// commitByTouch allocates the pages first, so that touching them cannot fault.
func commitByTouch(f *os.File, offset int64, b []byte) error {
	if err := allocate(f, offset, int64(len(b))); err != nil {
		return err
	}
	for page := range slices.Chunk(b, os.Getpagesize()) {
		page[0] = 0
	}
	return nil
}

// touch reads a byte of every page. The result keeps the reads from being
// optimised away.
//
//go:noinline
func touch(b []byte) (sum byte) {
	for page := range slices.Chunk(b, os.Getpagesize()) {
		sum += page[0]
	}
	return sum
}
