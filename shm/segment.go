package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// maxName is the longest name that memfd_create accepts.
const maxName = 249

// A Segment is its owner's handle on a piece of shared memory. Close must not
// run concurrently with any other method or with a use of the bytes.
type Segment struct {
	readWrite, readOnly *os.File
	mapping             *Mapping
	size                int64
}

// Create makes a zeroed memory segment and commits all its pages. The name is
// only a label, shown in /proc/PID/maps. If the host or the memory cgroup has
// too little left, the error wraps [ErrNoMemory].
func Create(name string, size int64) (*Segment, error) { return CreateOn(name, size, -1) }

// CreateOn is Create with a preference for the memory of a NUMA node, or with
// none if node is negative. A preference that cannot be met is no error:
// [Segment.Node] tells where the pages went.
func CreateOn(name string, size int64, node int) (*Segment, error) {
	return createUnder(os.DirFS("/"), name, size, node)
}

func createUnder(root fs.FS, name string, size int64, node int) (*Segment, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	for try := 1; ; try++ {
		s, err := tryCreate(root, name, size, node) // a try that fails gives its pages back
		if !errors.Is(err, errOvertaken) || try == maxTries {
			return s, err
		}
		time.Sleep(rand.N(maxPause))
	}
}

func tryCreate(root fs.FS, name string, size int64, node int) (*Segment, error) {
	if err := checkHeadroom(root, size); err != nil { // a hopeless size could not even be mapped
		return nil, err
	}
	f, err := sealedMemfd(name[:min(len(name), maxName)], size)
	if err != nil {
		return nil, fmt.Errorf("shm: create a segment of %s: %w", byteCount(size), err)
	}
	s, err := adopt(f, size)
	if err != nil {
		return nil, err
	}
	prefer(s.Bytes(), node)
	err = fill(root, size, func(offset, step int64) error {
		return commitError(size, commit(f, offset, s.Bytes()[offset:offset+step]))
	})
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// CreateFile makes a small zeroed file in memory that cannot shrink, and commits its pages. It does
// not check the headroom, because it is for what a connection needs, and a connection may free memory.
func CreateFile(name string, size int64) (*os.File, error) {
	f, err := sealedMemfd(name, size)
	if err != nil {
		return nil, fmt.Errorf("shm: create a file of %s: %w", byteCount(size), err)
	}
	if err := allocate(f, 0, size); err != nil {
		return nil, errors.Join(commitError(size, err), f.Close())
	}
	return f, nil
}

func sealedMemfd(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "memfd:"+name)
	if err := f.Truncate(size); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	// A seal against writing would also forbid punching the pages out.
	const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if _, err := unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, seals); err != nil {
		return nil, errors.Join(os.NewSyscallError("seal", err), f.Close())
	}
	return f, nil
}

// adopt makes a segment of f. It takes f over, and closes it on failure.
func adopt(f *os.File, size int64) (*Segment, error) {
	// A duplicate would share f's access mode; only a new open has its own.
	readOnly, err := os.Open("/proc/self/fd/" + strconv.Itoa(int(f.Fd())))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("shm: reopen a segment read-only: %w", err), f.Close())
	}
	m, err := mapFile(f, size, true)
	if err != nil {
		return nil, errors.Join(err, readOnly.Close(), f.Close())
	}
	return &Segment{readWrite: f, readOnly: readOnly, mapping: m, size: size}, nil
}

func commitError(size int64, err error) error {
	if err == nil {
		return nil
	}
	// Populating reports as EFAULT what a touch would have met as SIGBUS.
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EFAULT) {
		return fmt.Errorf("%w: the kernel refused the pages for a segment of %s (%w); %s",
			ErrNoMemory, byteCount(size), err, hostFix)
	}
	return fmt.Errorf("shm: commit a segment of %s: %w", byteCount(size), err)
}

// Bytes returns the owner's writable mapping, which is valid until Close.
func (s *Segment) Bytes() []byte { return s.mapping.Bytes() }

// Size returns the segment's length in bytes.
func (s *Segment) Size() int64 { return s.size }

// File lends a descriptor to pass to another process. The segment still owns
// it: the caller must not close it or use it after Close.
func (s *Segment) File(writable bool) *os.File {
	if writable {
		return s.readWrite
	}
	return s.readOnly
}

// Punch gives the segment's pages back to the system, even though other
// processes still map it. From then on they read zeros, and a page that is
// touched again is no longer committed in advance.
func (s *Segment) Punch() error {
	const mode = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	// A partly covered page would be zeroed but kept.
	page := int64(os.Getpagesize())
	if err := fallocate(s.readWrite, mode, 0, (s.size+page-1)/page*page); err != nil {
		return fmt.Errorf("shm: punch out a segment of %s: %w", byteCount(s.size), err)
	}
	return nil
}

// Close unmaps the segment and closes its descriptors. It leaves the contents
// alone, since other processes may still read them. A second call does nothing.
func (s *Segment) Close() error {
	if s.Bytes() == nil {
		return nil
	}
	return errors.Join(s.mapping.Close(), s.readOnly.Close(), s.readWrite.Close())
}

// allocate backs size bytes of f, from start, with pages or blocks. It goes in
// steps because older kernels undo a tmpfs fallocate that a signal interrupts,
// so that one long call might never finish.
func allocate(f *os.File, start, size int64) error {
	const step = 16 << 20
	for offset := int64(0); offset < size; offset += step {
		if err := fallocate(f, 0, start+offset, min(step, size-offset)); err != nil {
			return err
		}
	}
	return nil
}

func fallocate(f *os.File, mode uint32, offset, size int64) error {
	return os.NewSyscallError("fallocate", ignoringEINTR(func() error {
		return unix.Fallocate(int(f.Fd()), mode, offset, size)
	}))
}

func ignoringEINTR(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func checkSize(size int64) error {
	if size <= 0 || int64(int(size)) != size {
		return fmt.Errorf("shm: invalid segment size %d", size)
	}
	return nil
}

func byteCount(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
