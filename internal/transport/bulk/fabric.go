package bulk

import (
	"bufio"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"time"
)

// Fabric moves bytes straight between two arenas, beside the connection on which they are asked for.
type Fabric interface {
	NewEndpoint() (Endpoint, error)
}

// Endpoint is one end of a Fabric's path to one peer. Only Wake may be called concurrently.
type Endpoint interface {
	Address() []byte
	// Connect takes the peer's address, and a number that only the two ends know.
	Connect(address []byte, secret uint64) error
	// Reaches reports whether it can use that memory.
	Reaches(pieces [][]byte) bool
	// Begin begins to send or receive pieces that it reaches. The peer's pieces must have the same sizes.
	Begin(pieces [][]byte, sending bool)
	// Advance does some of the work, or sleeps briefly. It returns how many leading pieces are done.
	// An end whose pieces are done may still have work to do for its peer.
	Advance() (done int, err error)
	// Wake ends the sleep of this or the next Advance.
	Wake()
	// Close returns once nothing can read or write the pieces any more.
	Close()
}

const (
	maxAddress = 64 << 10
	maxPieces  = 1 << 20 // of a request: more than a pass has tensors
	received   = 3       // the receiver's word that it has all the pieces
)

var errMalformed = errors.New("the peer's list of extents is malformed")

// join gives a new stream an endpoint, which it connects to that of the stream's other end.
func (s *stream) join(fabric Fabric) (err error) {
	s.endpoint, err = fabric.NewEndpoint()
	if err != nil {
		return err
	}
	var own, other struct{ Secret, AddressSize uint64 }
	_ = binary.Read(rand.Reader, binary.LittleEndian, &own.Secret)
	own.AddressSize = uint64(len(s.endpoint.Address()))
	s.renewDeadline()
	_ = binary.Write(s.out, binary.LittleEndian, own)
	_, _ = s.out.Write(s.endpoint.Address())
	if err := errors.Join(s.flush(), binary.Read(s.in, binary.LittleEndian, &other)); err != nil {
		return fmt.Errorf("the peer gave no address on the fabric, and its log may say why: %w", err)
	}
	if other.AddressSize == 0 || other.AddressSize > maxAddress {
		return fmt.Errorf("the peer's address on the fabric has %d bytes", other.AddressSize)
	}
	address := make([]byte, other.AddressSize)
	if _, err := io.ReadFull(s.in, address); err != nil {
		return err
	}
	return s.endpoint.Connect(address, own.Secret^other.Secret)
}

// writeSizes tells the peer how this end's bytes lie. It gives no sizes if the fabric cannot reach
// them, as in a spill file, and reports whether it gave any.
func (s *stream) writeSizes(pieces [][]byte) bool {
	if len(pieces) > maxPieces || !s.endpoint.Reaches(pieces) {
		pieces = nil
	}
	words := binary.LittleEndian.AppendUint32(nil, uint32(len(pieces)))
	for _, piece := range pieces {
		words = binary.LittleEndian.AppendUint32(words, uint32(len(piece)))
	}
	_, _ = s.out.Write(words)
	return len(pieces) > 0
}

// readSizes reads what writeSizes wrote about so many bytes.
func readSizes(in *bufio.Reader, bytes uint64) ([]uint32, error) {
	var count uint32
	if err := binary.Read(in, binary.LittleEndian, &count); err != nil || count == 0 {
		return nil, err
	}
	if count > maxPieces {
		return nil, errMalformed
	}
	sizes := make([]uint32, count)
	if err := binary.Read(in, binary.LittleEndian, sizes); err != nil {
		return nil, err
	}
	var sum uint64
	for _, size := range sizes {
		sum += uint64(size)
	}
	if sum != bytes || slices.Contains(sizes, 0) {
		return nil, errMalformed
	}
	return sizes, nil
}

// cutAlike cuts pieces wherever the peer's end too, so that each is in one piece at both ends.
func cutAlike(pieces [][]byte, sizes []uint32) (cut [][]byte) {
	left := 0 // of the peer's current piece
	for _, piece := range pieces {
		for len(piece) > 0 {
			if left == 0 {
				left, sizes = int(sizes[0]), sizes[1:]
			}
			n := min(left, len(piece))
			cut = append(cut, piece[:n])
			piece = piece[n:]
			left -= n
		}
	}
	return cut
}

// sendByFabric returns once the receiver has said that it has all the pieces.
func (s *stream) sendByFabric(pieces [][]byte) error {
	if err := s.flush(); err != nil {
		return err
	}
	s.endpoint.Begin(pieces, true)
	return s.drive(len(pieces), func(int) error { return nil }, func() error {
		word, err := s.in.ReadByte()
		if err == nil && word != received {
			return errMalformed
		}
		return err
	})
}

// receiveByFabric returns once the pieces and the trailer have come. It tells came of their bytes as they do.
func (s *stream) receiveByFabric(r request, pieces [][]byte, came func(bytes int)) error {
	s.endpoint.Begin(pieces, false)
	counted := 0
	return s.drive(len(pieces), func(done int) error {
		came(int(total(pieces[counted:done])))
		counted = done
		if done < len(pieces) {
			return nil
		}
		return errors.Join(s.out.WriteByte(received), s.flush())
	}, func() error { return s.readTrailer(r) })
}

// drive works on a transfer until all its pieces are done and the peer's last word has been read. Reading that
// word meanwhile also notices a peer that has gone. After an error, the caller must close the endpoint.
func (s *stream) drive(pieces int, advanced func(done int) error, readLastWord func() error) error {
	var lastWord atomic.Pointer[error]
	reading := make(chan struct{})
	go func() {
		defer close(reading)
		lastWord.Store(new(readLastWord()))
		s.endpoint.Wake()
	}()
	defer func() {
		if lastWord.Load() == nil {
			_ = s.conn.SetReadDeadline(time.Now())
		}
		<-reading
	}()
	done, since := 0, time.Now()
	for {
		if word := lastWord.Load(); word != nil && (*word != nil || done == pieces) {
			return *word
		}
		now, err := s.endpoint.Advance()
		if err == nil && now > done {
			done, since = now, time.Now()
			s.renewDeadline()
			err = advanced(done)
		}
		if err != nil {
			return err
		}
		if time.Since(since) > s.timeout {
			return os.ErrDeadlineExceeded
		}
	}
}
