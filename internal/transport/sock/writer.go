package sock

import (
	"encoding/binary"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/transport/ring"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// keptBuffer is the largest buffer that is kept for reuse.
	keptBuffer = 4 << 20
	// ownBuffer is the largest that an idle writer keeps to itself. Larger ones are shared.
	ownBuffer = 64 << 10
)

var sharedBuffers sync.Pool // of *[]byte

// writer never blocks its callers. Whoever calls Flush writes, in the same
// goroutine; only when the socket or the ring is full does a goroutine take over.
type writer struct {
	raw syscall.RawConn

	mu      sync.Mutex
	codec   wire.Codec
	queued  batch
	writing bool          // someone owns the fields below
	ending  bool          // take no more frames, and shut down once all is written
	idle    chan struct{} // closed when writing ends; nil if nobody asked

	rings   *ring.End // nil while the socket carries the frames
	current batch
	sent    int // bytes of current
	wait    bool
	err     error
	send    func(fd uintptr) bool
}

// batch is a run of encoded frames and the files that go with some of them.
type batch struct {
	bytes []byte
	files []attachment
}

type attachment struct {
	at   int // where the frame starts
	file *os.File
}

func (b *batch) reset() {
	for _, a := range b.files {
		_ = a.file.Close()
	}
	b.bytes = b.bytes[:0]
	b.files = nil
	if cap(b.bytes) > ownBuffer {
		if cap(b.bytes) <= keptBuffer {
			sharedBuffers.Put(new(b.bytes))
		}
		b.bytes = nil
	}
}

func (w *writer) init(raw syscall.RawConn) {
	w.raw = raw
	w.send = w.sendCurrent
}

// BeBrief has tables that repeat sent only once. The other end must have said that it takes those.
func (w *writer) BeBrief() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.codec.BeBrief()
}

// Queue encodes a frame for the next Flush. It copies file, if there is one.
// If it cannot, it says why in a Bye and ends the stream.
func (w *writer) Queue(f wire.Frame, file *os.File) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ending {
		return
	}
	if w.queued.bytes == nil {
		if shared, ok := sharedBuffers.Get().(*[]byte); ok {
			w.queued.bytes = *shared
		}
	}
	start := len(w.queued.bytes)
	var files byte
	if file != nil {
		if copied, err := duplicate(file, "a file descriptor"); err != nil {
			f = &wire.Bye{Error: wire.AsError(err)}
			w.ending = true
		} else {
			w.queued.files = append(w.queued.files, attachment{start, os.NewFile(uintptr(copied), file.Name())})
			files = 1
		}
	}
	buf := w.codec.Append(append(w.queued.bytes, 0, 0, 0, 0, files), f)
	binary.LittleEndian.PutUint32(buf[start:], uint32(len(buf)-start-headerSize))
	w.queued.bytes = buf
}

// Post queues a frame and flushes.
func (w *writer) Post(f wire.Frame) {
	w.Queue(f, nil)
	w.Flush()
}

// Flush starts writing what is queued. A write that fails shuts the sending
// side, which the other end answers by closing, and so Read reports it.
func (w *writer) Flush() {
	w.mu.Lock()
	busy := w.writing
	w.writing = true
	w.mu.Unlock()
	if !busy {
		w.write(false)
	}
}

// CloseWrite ends the stream after the frames that are queued.
func (w *writer) CloseWrite() {
	w.mu.Lock()
	w.ending = true
	w.mu.Unlock()
	w.Flush()
}

// Backlog returns a channel that is closed when all has been written, or nil
// if no more than limit bytes wait for their turn. With a negative limit it
// returns nil only when nothing at all is being written.
func (w *writer) Backlog(limit int) <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.writing || len(w.queued.bytes) <= limit {
		return nil
	}
	if w.idle == nil {
		w.idle = make(chan struct{})
	}
	return w.idle
}

// Drain flushes, and waits until all has been written or the timeout has passed.
func (w *writer) Drain(timeout time.Duration) {
	w.Flush()
	if written := w.Backlog(-1); written != nil {
		select {
		case <-written:
		case <-time.After(timeout):
		}
	}
}

func (w *writer) write(wait bool) {
	w.wait = wait
	for w.sent < len(w.current.bytes) || w.advance() {
		err := w.raw.Write(w.send)
		switch {
		case err == nil && !wait && (w.err == unix.EAGAIN || w.err == errRingFull):
			go w.write(true)
			return
		case err == nil && w.err == errRingFull && w.awaitRoom():
		case err == nil && w.err == unix.ETOOMANYREFS:
			go w.writeLater()
			return
		case err != nil || w.err != nil:
			w.sent = len(w.current.bytes)
			w.fail()
		}
	}
}

// advance takes the next batch, or gives up the writer's role if there is none.
func (w *writer) advance() bool {
	w.current.reset()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.current, w.queued = w.queued, w.current
	w.sent = 0
	if len(w.current.bytes) > 0 {
		return true
	}
	if w.ending {
		shutdown(w.raw, unix.SHUT_WR)
	}
	if w.idle != nil {
		close(w.idle)
	}
	w.writing = false
	w.idle = nil
	return false
}

// sendCurrent writes as much of the current batch as the socket or the ring takes.
func (w *writer) sendCurrent(fd uintptr) bool {
	b := &w.current
	for w.sent < len(b.bytes) {
		var rights []byte
		end := len(b.bytes)
		later := b.files
		if len(later) > 0 && later[0].at == w.sent {
			rights = unix.UnixRights(int(later[0].file.Fd()))
			later = later[1:]
		}
		if len(later) > 0 {
			end = later[0].at
		}
		var n int
		if w.rings != nil {
			n, w.err = w.sendToRing(fd, b.bytes[w.sent:end], rights)
		} else {
			n, w.err = syscall.SendmsgN(int(fd), b.bytes[w.sent:end], rights, nil, unix.MSG_NOSIGNAL)
		}
		switch w.err {
		case nil:
			w.sent += n
			if rights != nil {
				_ = b.files[0].file.Close()
				b.files = later
			}
		case unix.EINTR:
		case unix.EAGAIN:
			return !w.wait
		default:
			return true
		}
	}
	return true
}

func (w *writer) fail() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ending = true
	w.queued.reset()
}

// inFlightRetry is the pause after ETOOMANYREFS: the user has more descriptors in sockets, sent and not yet
// received, than ulimit -n. Any of the user's processes may be the cause, and nothing signals its end.
const inFlightRetry = 10 * time.Millisecond

var waitingFiles atomic.Int32

// WaitingFiles counts the connections whose frames wait because the kernel takes no more descriptors.
func WaitingFiles() int { return int(waitingFiles.Load()) }

// writeLater keeps the writer's role, and so the order of frames, until the kernel takes the next descriptor.
func (w *writer) writeLater() {
	waitingFiles.Add(1)
	w.wait = false
	for stuckAt := w.sent; w.sent == stuckAt && w.err == unix.ETOOMANYREFS; {
		time.Sleep(inFlightRetry)
		w.err = nil
		_ = w.raw.Write(w.send) // write meets any failure again
	}
	waitingFiles.Add(-1)
	w.write(true)
}
