// Package bulk moves the bytes of passes between hosts, over connections that
// are already authenticated.
//
// The receiver asks for a range of a shipment's bytes, which are its tensors end to
// end. The sender answers with a status byte, the bytes, and a trailer. It holds the
// tensors until the trailer is written, so a trailer proves that none was freed early.
//
// On a connection that has a Fabric, the bytes travel on that, and all else on the connection.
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
	conn     net.Conn
	in       *bufio.Reader
	out      *bufio.Writer
	under    func() error // flushes what lies under conn, if anything does
	endpoint Endpoint     // nil without a fabric
	timeout  time.Duration
}

func newStream(conn net.Conn, timeout time.Duration) *stream {
	in, out := bufio.NewReaderSize(conn, bufferSize), bufio.NewWriterSize(conn, bufferSize)
	return &stream{conn: conn, in: in, out: out, timeout: timeout}
}

func (s *stream) flush() error {
	if err := s.out.Flush(); err != nil || s.under == nil {
		return err
	}
	return s.under()
}

// leaveFabric returns once the fabric can touch none of the stream's bytes.
func (s *stream) leaveFabric() {
	if s.endpoint != nil {
		s.endpoint.Close()
		s.endpoint = nil
	}
}

func (s *stream) close() {
	_ = s.conn.Close()
	s.leaveFabric()
}

// piecesOf returns a range of the runs, in pieces of at most one step.
func piecesOf(runs [][]byte, offset, size uint64) (pieces [][]byte) {
	for size > 0 {
		if offset >= uint64(len(runs[0])) {
			offset -= uint64(len(runs[0]))
			runs = runs[1:]
			continue
		}
		piece := runs[0][offset:]
		piece = piece[:min(uint64(len(piece)), size, step)]
		pieces = append(pieces, piece)
		offset += uint64(len(piece))
		size -= uint64(len(piece))
	}
	return pieces
}

// eachPiece calls move with each piece, and renews the deadline as it goes.
func (s *stream) eachPiece(pieces [][]byte, move func([]byte) (int, error)) error {
	moved := 0
	for _, piece := range pieces {
		moved += len(piece)
		if moved >= step {
			moved = 0
			s.renewDeadline()
		}
		if _, err := move(piece); err != nil {
			return err
		}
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

// Serve answers requests until the connection fails, and says why if that was before the first. It calls
// flush whenever the peer must get what was written. The fabric may be nil, if the peer's is too.
func Serve(conn net.Conn, flush func() error, fabric Fabric, timeout time.Duration, open Open) error {
	s := newStream(conn, timeout)
	s.under = flush
	defer s.leaveFabric()
	if fabric != nil {
		if err := s.join(fabric); err != nil {
			return err
		}
	}
	s.renewDeadline()
	for {
		var r request
		if binary.Read(s.in, binary.LittleEndian, &r) != nil || s.answer(r, open) != nil {
			return nil
		}
		_ = conn.SetDeadline(time.Time{})
	}
}

func (s *stream) answer(r request, open Open) (err error) {
	s.renewDeadline()
	var theirs []uint32
	if s.endpoint != nil {
		theirs, err = readSizes(s.in, r.Size)
		if err != nil {
			return err
		}
	}
	runs, done, ok := open(r.Link, r.Shipment)
	if ok {
		defer done()
	}
	if size := total(runs); !ok || r.Offset > size || r.Size > size-r.Offset {
		return errors.Join(s.out.WriteByte(refused), s.flush(), errRefused)
	}
	_ = s.out.WriteByte(granted)
	pieces := piecesOf(runs, r.Offset, r.Size)
	if theirs != nil && s.writeSizes(pieces) {
		err = s.sendByFabric(cutAlike(pieces, theirs))
	} else {
		err = s.eachPiece(pieces, s.out.Write)
	}
	if err != nil {
		s.leaveFabric() // while the bytes are still held
		return err
	}
	return errors.Join(binary.Write(s.out, binary.LittleEndian, r), s.flush())
}

// pull asks for a range, and returns how many of its bytes came, which it adds to filled as they do.
// It waits so long for the first. After an error, the fabric may write to the runs until the stream is closed.
func (s *stream) pull(r request, runs [][]byte, filled *atomic.Int64, wait time.Duration) (got uint64, err error) {
	_ = s.conn.SetDeadline(time.Now().Add(wait))
	pieces := piecesOf(runs, r.Offset, r.Size)
	_ = binary.Write(s.out, binary.LittleEndian, r)
	offered := s.endpoint != nil && s.writeSizes(pieces)
	if err := s.flush(); err != nil {
		return 0, err
	}
	status, err := s.in.ReadByte()
	if err != nil {
		return 0, err
	} else if status != granted {
		return 0, errRefused
	}
	s.renewDeadline()
	var theirs []uint32
	if offered {
		theirs, err = readSizes(s.in, r.Size)
		if err != nil {
			return 0, err
		}
	}
	came := func(n int) {
		got += uint64(n)
		filled.Add(int64(n))
	}
	if theirs != nil {
		err = s.receiveByFabric(r, cutAlike(pieces, theirs), came)
		return got, err
	}
	err = s.eachPiece(pieces, func(piece []byte) (int, error) {
		n, err := io.ReadFull(s.in, piece)
		came(n)
		return n, err
	})
	if err == nil {
		err = s.readTrailer(r)
	}
	return got, err
}

func (s *stream) readTrailer(r request) error {
	var trailer request
	err := binary.Read(s.in, binary.LittleEndian, &trailer)
	if err == nil && trailer != r {
		return errors.New("the bytes did not end in their trailer")
	}
	return err
}
