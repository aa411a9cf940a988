// Package filemap maps files that other processes may change, and makes reading
// them safe.
//
// A read past the end of a file that was cut short faults, or gives zeros in its
// last page, and one of a file that was rewritten mixes old bytes with new. Inside
// [Guard], each of these is an error that names the file. Mappings are found by
// address, so that tensors can stay plain slices.
package filemap

import (
	"fmt"
	"iter"
	"os"
	"reflect"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"
)

// Mapping is a whole file, mapped read-only.
type Mapping struct {
	Bytes mmap.MMap

	start, end uintptr
	file       *os.File
	opened     os.FileInfo
}

// open lists the mappings. A list never changes, so readers take no lock.
var open struct {
	sync.Mutex
	list atomic.Pointer[[]*Mapping]
}

func init() { open.list.Store(new([]*Mapping)) }

func list() []*Mapping { return *open.list.Load() }

func update(change func([]*Mapping) []*Mapping) {
	open.Lock()
	defer open.Unlock()
	changed := change(slices.Clone(list()))
	open.list.Store(&changed)
}

// Any reports whether any file is mapped. If none is, nothing needs a guard.
func Any() bool { return len(list()) > 0 }

// Map maps a file that is not empty. The caller may close the file at once.
func Map(file *os.File) (*Mapping, error) {
	opened, err := file.Stat()
	if err != nil {
		return nil, err
	}
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	m := &Mapping{file: os.NewFile(uintptr(fd), file.Name()), opened: opened}
	m.Bytes, err = mmap.MapRegion(m.file, int(opened.Size()), mmap.RDONLY, 0, 0)
	if err != nil {
		_ = m.file.Close()
		return nil, err
	}
	m.start = address(m.Bytes)
	m.end = m.start + uintptr(len(m.Bytes))
	update(func(all []*Mapping) []*Mapping { return append(all, m) })
	return m, nil
}

// Close unmaps the file. Call it once.
func (m *Mapping) Close() error {
	update(func(all []*Mapping) []*Mapping {
		return slices.DeleteFunc(all, func(other *Mapping) bool { return other == m })
	})
	_ = m.file.Close() // only read from
	return m.Bytes.Unmap()
}

func address(b []byte) uintptr { return reflect.ValueOf(&b[0]).Pointer() }

func find(mappings []*Mapping, at uintptr) *Mapping {
	for _, m := range mappings {
		if m.start <= at && at < m.end {
			return m
		}
	}
	return nil
}

// Error says what became of a file while it was mapped.
type Error struct{ path, what string }

func (e *Error) Error() string { return e.path + " " + e.what }

// unchanged fails if the file's size or modification time is not what it was.
func (m *Mapping) unchanged() error {
	now, err := m.file.Stat()
	switch {
	case err != nil:
		return &Error{m.file.Name(), fmt.Sprint("can no longer be read: ", err)}
	case now.Size() < m.opened.Size():
		what := fmt.Sprintf("was cut short while it was being read, from %d bytes to %d", m.opened.Size(), now.Size())
		return &Error{m.file.Name(), what}
	case now.Size() != m.opened.Size() || !now.ModTime().Equal(m.opened.ModTime()):
		return &Error{m.file.Name(), "changed while it was being read"}
	}
	return nil
}

// Guard calls read, which reads this mapping. See the function [Guard].
func (m *Mapping) Guard(read func() error) error { return guard([]*Mapping{m}, read) }

// Guard calls read, which reads the sources. If one lies in a file that has changed
// or cannot be read, the result is an *Error, and what read has produced is worthless.
// Goroutines that help read must pass their faults on to it, as panics.
func Guard(sources iter.Seq[[]byte], read func() error) error {
	all := list()
	var used []*Mapping
	for source := range sources {
		if len(source) == 0 || find(used, address(source)) != nil {
			continue
		}
		m := find(all, address(source))
		if m != nil {
			used = append(used, m)
		}
	}
	return guard(used, read)
}

func guard(used []*Mapping, read func() error) error {
	err := catchFaults(used, read)
	for _, m := range used {
		changed := m.unchanged()
		if changed != nil {
			return changed
		}
	}
	return err
}

func catchFaults(used []*Mapping, read func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if cause == nil {
			return
		}
		fault, ok := cause.(interface{ Addr() uintptr })
		if !ok || find(used, fault.Addr()) == nil {
			panic(cause)
		}
		m := find(used, fault.Addr())
		err = &Error{m.file.Name(), fmt.Sprintf("could not be read at byte %d", fault.Addr()-m.start)}
	}()
	return read()
}
