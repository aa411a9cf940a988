// Package ring is a pair of byte streams in memory that two processes share, one in each direction.
// Reading and writing make no system call. docs/internals/protocol.md gives the layout.
//
// The other process can write anything into that memory at any time. So each end keeps its own
// position to itself, loads the other's once and checks it, and copies bytes out before they are used.
// Whatever the memory holds, no access leaves it.
//
// All shared words are atomic, and Go's atomics are sequentially consistent. A position is stored after
// the bytes that it covers are written or read, which orders those on any processor. A side that will
// sleep sets its flag and then looks again, while the other moves its position and then looks at the flag.
// One of the two therefore sees the other's store, and no wake-up is lost.
package ring

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/shm"
)

const (
	// Size is how many bytes each direction holds.
	Size = 64 << 10
	// FileSize is the size of the shared memory: a page of headers, and the bytes of both directions.
	FileSize = headersSize + 2*Size

	headersSize = 4096
)

// ErrCorrupt says that the other process has stored a position that cannot be.
var ErrCorrupt = errors.New("the ring in shared memory has been overwritten")

// header is the shared words of one direction. Each has two cache lines to itself.
type header struct {
	written      atomic.Uint64
	_            [120]byte
	read         atomic.Uint64
	_            [120]byte
	readerSleeps atomic.Uint32 // a Sleep; also a futex
	_            [124]byte
	writerWaits  atomic.Uint32 // also a futex
	_            [124]byte
}

// Side says which process an end belongs to. It is the number of the direction in which that writes.
type Side int

// The sides.
const (
	Client Side = iota
	Worker
)

// End is one process's end of both directions. Any goroutine may call its methods.
type End struct {
	in, out stream
	mapping *shm.Mapping
}

// stream is one direction, as one of its ends sees it.
type stream struct {
	mu       sync.Mutex // keeps the memory mapped
	header   *header    // nil once closed
	bytes    []byte
	position uint64 // how many bytes this end has read, or written
	seen     uint64 // of a writer: the reader's position, when it was last checked
}

// Create makes the memory of a new pair. The caller passes the file to Open, and to the other process.
func Create() (*os.File, error) { return shm.CreateFile("tensorferry-ring", FileSize) }

// Open maps a pair. The file stays the caller's.
func Open(file *os.File, side Side) (*End, error) {
	mapping, err := shm.Map(file, FileSize, true)
	if err != nil {
		return nil, err
	}
	e := &End{mapping: mapping}
	e.out.open(mapping.Bytes(), int(side))
	e.in.open(mapping.Bytes(), 1-int(side))
	return e, nil
}

func (s *stream) open(memory []byte, direction int) {
	s.header = headerOf(memory, direction)
	s.bytes = memory[headersSize+direction*Size:][:Size]
}

// Close unmaps the memory, and ends an AwaitRoom. The other end can still read what was written.
func (e *End) Close() {
	e.in.mu.Lock()
	defer e.in.mu.Unlock()
	e.out.mu.Lock()
	defer e.out.mu.Unlock()
	if e.out.header != nil {
		e.out.header.writerWaits.Store(0)
		futexWake(&e.out.header.writerWaits)
	}
	e.in.header = nil
	e.out.header = nil
	_ = e.mapping.Close() // it fails only for memory that is not mapped
}

// Read copies out as much as has come and fits. If the writer waited for room, the caller must wake it.
func (e *End) Read(into []byte) (n int, wake bool, _ error) {
	s := &e.in
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.header == nil {
		return 0, false, net.ErrClosed
	}
	unread := s.header.written.Load() - s.position
	if unread > Size {
		return 0, false, ErrCorrupt
	}
	n = min(int(unread), len(into))
	if n == 0 {
		return 0, false, nil
	}
	first := copy(into[:n], s.bytes[s.position%Size:])
	copy(into[first:n], s.bytes)
	s.position += uint64(n)
	s.header.read.Store(s.position)
	wake = take(&s.header.writerWaits) != 0
	if wake {
		futexWake(&s.header.writerWaits)
	}
	return n, wake, nil
}

// Write copies in as much as there is room for. If the reader sleeps on its socket, the caller must wake it.
func (e *End) Write(bytes []byte) (n int, wake bool, _ error) {
	s := &e.out
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.header == nil {
		return 0, false, net.ErrClosed
	}
	if s.room() < len(bytes) { // otherwise the reader's cache line is left alone
		read := s.header.read.Load()
		if s.position-read > Size {
			return 0, false, ErrCorrupt
		}
		s.seen = read
	}
	n = min(s.room(), len(bytes))
	if n == 0 {
		return 0, false, nil
	}
	first := copy(s.bytes[s.position%Size:], bytes[:n])
	copy(s.bytes, bytes[first:n])
	s.position += uint64(n)
	s.header.written.Store(s.position)
	sleep := Sleep(take(&s.header.readerSleeps))
	if sleep == OnFutex {
		futexWake(&s.header.readerSleeps)
	}
	return n, sleep == OnSocket, nil
}

func (s *stream) room() int { return Size - int(s.position-s.seen) }

// take clears a flag, and returns what it was.
func take(flag *atomic.Uint32) uint32 {
	if flag.Load() == 0 {
		return 0
	}
	return flag.Swap(0)
}

// Unread returns how many bytes Read would find. It is not zero if Read would fail.
func (e *End) Unread() int {
	s := &e.in
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.header == nil {
		return 1
	}
	return int(min(s.header.written.Load()-s.position, Size))
}

// Sleep says how the next write must wake a reader.
type Sleep uint32

// The ways to sleep.
const (
	Awake Sleep = iota
	OnSocket
	OnFutex // see AwaitBytes
)

// SetSleep says how this end is about to sleep. Check Unread between this and the sleep.
// OnSocket leaves a thread that sleeps on the futex alone.
func (e *End) SetSleep(how Sleep) {
	s := &e.in
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.header == nil:
	case how == OnSocket:
		s.header.readerSleeps.CompareAndSwap(uint32(Awake), uint32(OnSocket))
	case how == OnFutex:
		s.header.readerSleeps.Store(uint32(OnFutex))
	default:
		take(&s.header.readerSleeps)
	}
}

// Wake ends an AwaitBytes of this process. The end may be nil.
func (e *End) Wake() {
	if e == nil {
		return
	}
	s := &e.in
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.header != nil && s.header.readerSleeps.CompareAndSwap(uint32(OnFutex), uint32(Awake)) {
		futexWake(&s.header.readerSleeps)
	}
}

// AwaitBytes follows SetSleep(OnFutex), and blocks the calling thread until a write or the timeout.
// Call it only inside spin.Block.
func (e *End) AwaitBytes(timeout time.Duration) {
	s := &e.in
	s.mu.Lock()
	if s.header == nil {
		s.mu.Unlock()
		return
	}
	sleeps := &s.header.readerSleeps // under the lock, since Go may check the pointer by reading through it
	s.mu.Unlock()
	rawFutexWait(sleeps, uint32(OnFutex), timeout)
}

// AwaitRoom follows a Write that found no room. It sleeps until there may be some, or for the timeout.
func (e *End) AwaitRoom(timeout time.Duration) {
	s := &e.out
	s.mu.Lock()
	h := s.header
	if h == nil {
		s.mu.Unlock()
		return
	}
	waits := &h.writerWaits
	waits.Store(1)
	full := h.read.Load() == s.seen
	s.mu.Unlock()
	if full {
		futexWait(waits, 1, timeout)
	}
}
