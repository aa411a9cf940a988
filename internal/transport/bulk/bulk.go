// Package bulk moves the bytes of passes between hosts, over connections that
// are already authenticated.
//
// The receiver asks for a range of a shipment's bytes, which are its tensors end to
// end. The sender answers with a status byte, the bytes, and a trailer. It holds the
// tensors until the trailer is written, so a trailer proves that none was freed early.
package bulk

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// request is what travels, as little-endian words. The trailer repeats it.
type request struct{ Link, Shipment, Offset, Size uint64 }

const (
	granted = iota + 1
	refused

	bufferSize = 16 << 10 // a TLS record, so that small tensors share one
	// The link's timeout applies to each step of this many bytes.
	step = 1 << 20
)

var errRefused = errors.New("the sender has no such pass for this worker")

// stream is one connection.
type stream struct {
	conn    net.Conn
	in      *bufio.Reader
	out     *bufio.Writer
	timeout time.Duration
}

func newStream(conn net.Conn, timeout time.Duration) *stream {
	return &stream{conn, bufio.NewReaderSize(conn, bufferSize), bufio.NewWriterSize(conn, bufferSize), timeout}
}

// eachPiece calls move with each piece of a range of the runs, and renews the deadline as it goes.
func (s *stream) eachPiece(runs [][]byte, offset, size uint64, move func([]byte) (int, error)) error {
	moved := 0
	for size > 0 {
		if offset >= uint64(len(runs[0])) {
			offset -= uint64(len(runs[0]))
			runs = runs[1:]
			continue
		}
		piece := runs[0][offset:]
		piece = piece[:min(uint64(len(piece)), size, step)]
		moved += len(piece)
		if moved >= step {
			moved = 0
			s.renewDeadline()
		}
		if _, err := move(piece); err != nil {
			return err
		}
		offset += uint64(len(piece))
		size -= uint64(len(piece))
	}
	return nil
}

func (s *stream) renewDeadline() { _ = s.conn.SetDeadline(time.Now().Add(s.timeout)) }

func total(runs [][]byte) (size uint64) {
	for _, run := range runs {
		size += uint64(len(run))
	}
	return size
}

// Open returns a shipment's bytes, which stay until done is called, or false.
type Open func(link, shipment uint64) (runs [][]byte, done func(), ok bool)

// Serve answers requests until the connection fails. It calls flush after each answer.
func Serve(conn net.Conn, flush func() error, timeout time.Duration, open Open) {
	s := newStream(conn, timeout)
	s.renewDeadline()
	for {
		var r request
		if binary.Read(s.in, binary.LittleEndian, &r) != nil || errors.Join(s.answer(r, open), flush()) != nil {
			return
		}
		_ = conn.SetDeadline(time.Time{})
	}
}

func (s *stream) answer(r request, open Open) error {
	s.renewDeadline()
	runs, done, ok := open(r.Link, r.Shipment)
	if ok {
		defer done()
	}
	if size := total(runs); !ok || r.Offset > size || r.Size > size-r.Offset {
		return errors.Join(s.out.WriteByte(refused), s.out.Flush(), errRefused)
	}
	_ = s.out.WriteByte(granted)
	if err := s.eachPiece(runs, r.Offset, r.Size, s.out.Write); err != nil {
		return err
	}
	return errors.Join(binary.Write(s.out, binary.LittleEndian, r), s.out.Flush())
}

// pull asks for a range, and returns how many of its bytes came, which it adds to
// filled as they do. It waits so long for the first.
func (s *stream) pull(r request, runs [][]byte, filled *atomic.Int64, wait time.Duration) (got uint64, _ error) {
	_ = s.conn.SetDeadline(time.Now().Add(wait))
	if err := errors.Join(binary.Write(s.out, binary.LittleEndian, r), s.out.Flush()); err != nil {
		return 0, err
	}
	status, err := s.in.ReadByte()
	if err != nil {
		return 0, err
	} else if status != granted {
		return 0, errRefused
	}
	s.renewDeadline()
	err = s.eachPiece(runs, r.Offset, r.Size, func(piece []byte) (int, error) {
		n, err := io.ReadFull(s.in, piece)
		got += uint64(n)
		filled.Add(int64(n))
		return n, err
	})
	if err != nil {
		return got, err
	}
	var trailer request
	err = binary.Read(s.in, binary.LittleEndian, &trailer)
	if err == nil && trailer != r {
		err = errors.New("the bytes did not end in their trailer")
	}
	return got, err
}
