package sock

import (
	"io"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// ErrLarge says that the next frame of a confined connection does not fit its
// buffer. The stream is intact, and a Room can read the frame.
var ErrLarge error = wire.Errorf(wire.TooLarge,
	"a frame is above the limit of %s for a greeting", units.Size(readBuffer))

// Confine keeps a connection's buffer from growing. Call it before the first read.
func (r *reader) Confine() { r.confined = true }

const (
	roomSize = 4 * wire.MaxFrame
	// maxStall is how long a frame may stop in the middle while others wait for its room.
	maxStall = 5 * time.Second
	roomTick = 100 * time.Millisecond
)

// Room is the memory that confined connections share for their large frames,
// so that it does not grow with their number. The zero value is ready.
type Room struct {
	mu      sync.Mutex
	used    int
	waiting int
	freed   chan struct{} // closed when used falls; nil if nobody waits
}

// Read follows ErrLarge. It waits for room, and gives handle the frame, whose
// files it closes. Its errors are those of the connection's Read.
func (room *Room) Read(conn *Conn, handle func(wire.Frame)) error {
	r := &conn.reader
	size, files := r.header()
	claimed, err := room.claim(r, size)
	if err != nil {
		return err
	}
	defer room.release(claimed)

	own := r.buf
	defer func() {
		r.buf = own
		r.start, r.end = 0, 0
	}()
	r.buf = make([]byte, size)
	r.end = copy(r.buf, own[r.start+headerSize:r.end])
	r.start = 0
	r.wait = false
	lastRead := time.Now()
	for r.end < size {
		switch err := r.fill(); {
		case err == nil:
			lastRead = time.Now()
		case err != errNotYet:
			return err
		case time.Since(lastRead) > maxStall && room.wanted():
			return wire.Errorf(wire.TooLarge, "a frame of %s stopped for more than the limit of %v, "+
				"while others waited for its part of the %s for large frames",
				units.Size(int64(size)), maxStall, units.Size(roomSize))
		case r.mustWake() && poll(r.raw, unix.POLLIN, roomTick):
			r.drainSocket()
		}
	}
	frame, unwanted, err := r.decode(r.buf, files)
	CloseFiles(unwanted)
	if err == nil {
		handle(frame)
	}
	return err
}

// claim waits until it can take size bytes. It takes none for a frame that has
// arrived whole, and does not wait for one that never will.
func (room *Room) claim(r *reader, size int) (claimed int, _ error) {
	room.mu.Lock()
	defer room.mu.Unlock()
	room.waiting++
	defer func() { room.waiting-- }()
	for room.used+size > roomSize {
		if room.freed == nil {
			room.freed = make(chan struct{})
		}
		freed := room.freed
		room.mu.Unlock()
		ended := poll(r.raw, unix.POLLRDHUP, 0)
		whole := r.arrived() >= headerSize+size
		if !whole && !ended {
			select {
			case <-freed:
			case <-time.After(roomTick):
			}
		}
		room.mu.Lock()
		if whole {
			return 0, nil
		}
		if ended {
			return 0, io.EOF
		}
	}
	room.used += size
	return size, nil
}

func (room *Room) release(size int) {
	room.mu.Lock()
	defer room.mu.Unlock()
	room.used -= size
	if room.freed != nil {
		close(room.freed)
		room.freed = nil
	}
}

func (room *Room) wanted() bool {
	room.mu.Lock()
	defer room.mu.Unlock()
	return room.waiting > 0
}

// arrived counts the unread bytes, here and in the ring or the kernel.
func (r *reader) arrived() int {
	var n int
	if r.rings != nil {
		n = r.rings.Unread()
	} else {
		_ = r.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) })
	}
	return r.end - r.start + n
}
