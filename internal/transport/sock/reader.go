package sock

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/transport/ring"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const readBuffer = 64 << 10

type reader struct {
	raw        syscall.RawConn
	codec      wire.Codec
	buf        []byte
	start, end int // buf[start:end] is unread
	confined   bool
	wait       bool // for bytes, in the current call

	rings   *ring.End // nil while the socket carries the frames
	ended   error     // of the socket beside the rings
	wakeUps [256]byte

	// The arguments and results of recvmsg, kept here so that a read makes no closure.
	recv           func(fd uintptr)
	recvOrWait     func(fd uintptr) bool
	into, oob      []byte
	n, oobn, flags int
	err            error

	filesMu sync.Mutex
	files   []*os.File // arrived, and not yet claimed by a frame
	closed  bool
}

func (r *reader) init(raw syscall.RawConn) {
	r.raw = raw
	r.buf = make([]byte, readBuffer)
	r.oob = make([]byte, unix.CmsgSpace(4*wire.MaxFiles))
	r.recv = func(fd uintptr) {
		r.err = unix.EINTR
		for r.err == unix.EINTR {
			r.n, r.oobn, r.flags, _, r.err = syscall.Recvmsg(int(fd), r.into, r.oob, unix.MSG_CMSG_CLOEXEC)
		}
	}
	r.recvOrWait = func(fd uintptr) bool {
		r.recv(fd)
		return r.err != unix.EAGAIN
	}
}

// Read returns the next frame and its files, all of which the caller owns. It
// returns io.EOF once the other end has closed, even in the middle of a frame.
// After any other error the stream is of no more use, except to Discard.
func (r *reader) Read() (wire.Frame, []*os.File, error) {
	r.wait = true
	return r.read()
}

// TryRead is Read, but returns no frame rather than wait for one.
func (r *reader) TryRead() (wire.Frame, []*os.File, error) {
	r.wait = false
	frame, files, err := r.read()
	if err == errNotYet {
		err = nil
	}
	return frame, files, err
}

var errNotYet = errors.New("no bytes have come")

func (r *reader) read() (wire.Frame, []*os.File, error) {
	if err := r.need(headerSize); err != nil {
		return nil, nil, err
	}
	size, files := r.header()
	if size > wire.MaxFrame || files > wire.MaxFiles {
		return nil, nil, wire.Errorf(wire.Invalid, "a frame of %d bytes and %d files is above the limits of %d and %d",
			size, files, wire.MaxFrame, wire.MaxFiles)
	}
	if err := r.need(headerSize + size); err != nil {
		return nil, nil, err
	}
	body := bytes.Clone(r.buf[r.start+headerSize:][:size])
	r.start += headerSize + size
	return r.decode(body, files)
}

func (r *reader) header() (size, files int) {
	return int(binary.LittleEndian.Uint32(r.buf[r.start:])), int(r.buf[r.start+4])
}

func (r *reader) decode(body []byte, files int) (wire.Frame, []*os.File, error) {
	frame, rest, err := r.codec.Decode(body)
	if err != nil {
		return nil, nil, err
	}
	if len(rest) > 0 {
		return nil, nil, wire.Errorf(wire.Invalid, "%d stray bytes follow a %s frame", len(rest), wire.Name(frame))
	}
	if files == 0 {
		return frame, nil, nil
	}
	r.fetchFiles(files)
	claimed, err := r.claim(files)
	return frame, claimed, err
}

// Buffered reports whether Read has a whole frame at hand.
func (r *reader) Buffered() bool {
	unread := r.buf[r.start:r.end]
	return len(unread) >= headerSize && len(unread)-headerSize >= int(binary.LittleEndian.Uint32(unread))
}

// Discard reads and drops everything until the other end or Close ends it.
func (r *reader) Discard() {
	r.closeFiles()
	for {
		for !r.mustWake() {
			if _, err := r.readRing(r.buf); err != nil {
				break
			}
		}
		_, err := r.receive(r.buf, true)
		if _, failed := errors.AsType[*os.SyscallError](err); failed {
			time.Sleep(100 * time.Millisecond) // callers take a return as proof of the end
		} else if err != nil && !errors.Is(err, errTruncated) {
			return
		}
	}
}

// need reads until n bytes are unread. The buffer grows only as bytes arrive.
func (r *reader) need(n int) error {
	for r.end-r.start < n {
		unread := r.buf[r.start:r.end]
		switch {
		case len(unread) == len(r.buf) && r.confined:
			return ErrLarge
		case len(unread) == len(r.buf):
			r.buf = make([]byte, min(2*len(r.buf), n))
		case len(unread) == 0 && len(r.buf) > keptBuffer:
			r.buf = make([]byte, readBuffer)
		}
		if r.start > 0 || len(unread) == 0 || &r.buf[0] != &unread[0] {
			r.start = 0
			r.end = copy(r.buf, unread)
		}
		if err := r.fill(); err != nil {
			return err
		}
	}
	return nil
}

var errTruncated = errors.New("file descriptors were lost on their way in")

// fill adds some bytes to the buffer.
func (r *reader) fill() error {
	if r.rings != nil {
		return r.fillFromRing()
	}
	n, err := r.receive(r.buf[r.end:], r.wait)
	r.end += n
	return err
}

// receive reads the socket once, and queues the files that come.
func (r *reader) receive(into []byte, wait bool) (n int, err error) {
	r.into = into
	if wait {
		err = r.raw.Read(r.recvOrWait)
	} else {
		err = r.raw.Control(r.recv)
	}
	r.into = nil
	switch {
	case err != nil:
		return 0, err
	case r.err == unix.EAGAIN:
		return 0, errNotYet
	case r.err == unix.ECONNRESET || r.err == nil && r.n == 0:
		return 0, io.EOF
	case r.err != nil:
		return 0, os.NewSyscallError("recvmsg", r.err)
	case r.oobn > 0:
		err = r.queueFiles(r.oob[:r.oobn])
	}
	if err == nil && r.flags&unix.MSG_CTRUNC != 0 {
		err = fmt.Errorf("%w: %s", errTruncated, describeFileLimit())
	}
	return r.n, err
}

func (r *reader) queueFiles(oob []byte) error {
	messages, err := unix.ParseSocketControlMessage(oob)
	if err != nil {
		return err
	}
	r.filesMu.Lock()
	defer r.filesMu.Unlock()
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i]) // fails only for other kinds of message
		for _, fd := range fds {
			if r.closed {
				_ = unix.Close(fd)
			} else {
				r.files = append(r.files, os.NewFile(uintptr(fd), "received"))
			}
		}
	}
	if len(r.files) > 2*wire.MaxFiles {
		return wire.Errorf(wire.Invalid, "%d file descriptors came that no frame takes", len(r.files))
	}
	return nil
}

func (r *reader) unclaimed() int {
	r.filesMu.Lock()
	defer r.filesMu.Unlock()
	return len(r.files)
}

func (r *reader) claim(n int) ([]*os.File, error) {
	r.filesMu.Lock()
	defer r.filesMu.Unlock()
	if n > len(r.files) && r.ended != nil && r.ended != io.EOF {
		return nil, r.ended
	}
	if n > len(r.files) {
		return nil, wire.Errorf(wire.Invalid, "a frame takes %d file descriptors, but %d came", n, len(r.files))
	}
	claimed := r.files[:n:n]
	r.files = r.files[n:]
	return claimed, nil
}

func (r *reader) closeFiles() {
	r.filesMu.Lock()
	defer r.filesMu.Unlock()
	CloseFiles(r.files)
	r.files = nil
	r.closed = true
}
