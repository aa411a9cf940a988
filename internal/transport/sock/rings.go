package sock

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/transport/ring"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// OfferRings is the worker's side of the change to rings: it sends their file with the last frame that
// the socket carries. No other goroutine may be reading or writing.
func (c *Conn) OfferRings(last wire.Frame) error {
	file, err := ring.Create()
	if err != nil {
		return err
	}
	defer CloseFiles([]*os.File{file})
	end, err := ring.Open(file, ring.Worker)
	if err != nil {
		return err
	}
	c.Queue(last, file)
	c.Flush()
	if written := c.Backlog(-1); written != nil {
		<-written
	}
	c.useRings(end)
	return nil
}

// AcceptRings is the client's side of the change to rings. The file stays the caller's.
func (c *Conn) AcceptRings(file *os.File) error {
	end, err := ring.Open(file, ring.Client)
	if err == nil {
		c.useRings(end)
	}
	return err
}

func (c *Conn) useRings(end *ring.End) {
	c.closeMu.Lock()
	defer c.closeMu.Unlock()
	if c.closed.Err() != nil {
		end.Close()
	}
	c.reader.rings = end
	c.start, c.end = 0, 0 // whatever else the socket has brought can only be a wake-up
	c.writeTo(end)
}

func (w *writer) writeTo(rings *ring.End) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.rings = rings
}

// wakeUp is what is sent on the socket to wake the other end, and to carry a file.
var wakeUp = []byte{0}

// fillFromRing is fill for a connection with rings.
func (r *reader) fillFromRing() error {
	for {
		if r.ended != nil && r.ended != io.EOF {
			return r.ended
		}
		n, err := r.readRing(r.buf[r.end:])
		r.end += n
		switch {
		case err != nil || n > 0:
			return err
		case r.ended != nil: // the ring was empty after the socket had ended, so no frame is left
			return r.ended
		case !r.wait:
			return errNotYet
		case r.mustWake():
			if err := r.awaitSocket(); err != nil {
				return err
			}
			r.drainSocket()
		}
	}
}

func (r *reader) readRing(into []byte) (int, error) {
	n, writerWaits, err := r.rings.Read(into)
	if writerWaits {
		_ = r.raw.Control(wake)
	}
	if err == ring.ErrCorrupt {
		return 0, wire.Errorf(wire.Invalid, "%v", err)
	}
	return n, err
}

// mustWake asks the other end to use the socket with its next bytes, and reports whether none have come.
// Only then may the caller sleep on the socket. Any goroutine may call it.
func (r *reader) mustWake() bool {
	if r.rings == nil {
		return true
	}
	r.rings.SetSleep(ring.OnSocket)
	return r.rings.Unread() == 0
}

// needNotWake undoes mustWake, for a reader that will poll.
func (r *reader) needNotWake() {
	if r.rings != nil {
		r.rings.SetSleep(ring.Awake)
	}
}

// awaitSocket sleeps until the socket is readable. It may return early.
func (r *reader) awaitSocket() error {
	slept := false
	return r.raw.Read(func(fd uintptr) bool {
		if slept {
			return true
		}
		slept = true
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n > 0
	})
}

// drainSocket takes wake-ups, files or the end from the socket of a connection with rings, and
// reports whether there was anything. A read of the ring must follow.
func (r *reader) drainSocket() bool {
	if r.rings == nil || r.ended != nil {
		return false
	}
	_, err := r.receive(r.wakeUps[:], false)
	if err != errNotYet {
		r.ended = err
	}
	return err == nil
}

// maxDrains bounds the reads in search of a frame's files, since the other end could send wake-ups for ever.
const maxDrains = 2 * wire.MaxFiles

// fetchFiles reads the socket until n files are at hand. They were sent before their frame was written.
func (r *reader) fetchFiles(n int) {
	for tries := 0; tries < maxDrains && r.unclaimed() < n && r.drainSocket(); tries++ {
	}
}

var errRingFull = errors.New("the ring is full")

// sendToRing is sendmsg for a connection with rings. A file goes ahead on the socket, with none of the bytes.
func (w *writer) sendToRing(fd uintptr, bytes, rights []byte) (int, error) {
	if rights != nil {
		_, err := syscall.SendmsgN(int(fd), wakeUp, rights, nil, unix.MSG_NOSIGNAL)
		return 0, err
	}
	n, readerSleeps, err := w.rings.Write(bytes)
	if readerSleeps {
		wake(fd)
	}
	if err == nil && n == 0 {
		err = errRingFull
	}
	return n, err
}

// endCheck is how often a writer that waits for room looks whether the other end is still there.
const endCheck = 200 * time.Millisecond

// awaitRoom sleeps until the ring may have room. It reports false if the other end has closed.
// One that has shut only its sending side reads on, and would take this end's failure for its EOF.
func (w *writer) awaitRoom() bool {
	if poll(w.raw, unix.POLLHUP, 0) {
		return false
	}
	w.rings.AwaitRoom(endCheck)
	return true
}
