package bulk

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Streams is how many connections a link has at most.
	Streams = 4
	// tries is how many new connections a part gets.
	tries = 3
	// idleTimeout is how long a connection that has been idle may take to answer.
	// A firewall may have forgotten it, and a new one costs only a handshake.
	idleTimeout = 2 * time.Second
)

// A pass is split among streams in parts of at least minPart bytes. A part has
// at most maxPart, so that a huge pass does not keep the others waiting.
const minPart, maxPart = 512 << 10, 16 << 20

func partSize(size uint64) uint64 { return min(max((size+Streams-1)/Streams, minPart), maxPart) }

// Progress records which bytes of some runs have come. A pull that failed goes on
// from there if it is given the same runs again, even by another sender. The zero
// value has none. It serves one pull at a time.
type Progress struct {
	// Hashed says that the caller will check the bytes, so those that came without their trailer count too.
	Hashed bool

	filled atomic.Int64
	parts  []uint64 // how many leading bytes each has
}

// Filled counts the bytes that have come. It may be called during a pull.
func (p *Progress) Filled() int64 { return p.filled.Load() }

// Transport moves the bytes of one peer's shipments to this host.
type Transport interface {
	// Pull fills runs with the bytes of a shipment, and records in progress those that
	// have come. When it returns, nothing may be writing to them.
	Pull(ctx context.Context, shipment uint64, runs [][]byte, progress *Progress) error
}

// Puller pulls over one link. Its methods may be called concurrently.
type Puller struct {
	link    uint64
	timeout time.Duration
	dial    func() (net.Conn, error)
	idle    chan *stream // nil for one that is not connected

	mu   sync.Mutex
	rate float64
}

// NewPuller returns a puller that connects as it needs to.
// Whoever gives dial closes its connections when the link ends.
func NewPuller(link uint64, timeout time.Duration, dial func() (net.Conn, error)) *Puller {
	p := &Puller{link: link, timeout: timeout, dial: dial, idle: make(chan *stream, Streams)}
	for range Streams {
		p.idle <- nil
	}
	return p
}

// Pull fills runs with those of a shipment's bytes that progress lacks. When it returns, nothing is writing to them.
func (p *Puller) Pull(ctx context.Context, shipment uint64, runs [][]byte, progress *Progress) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var parts sync.WaitGroup
	var start time.Time
	size := total(runs)
	part, lacking := partSize(size), size-uint64(progress.Filled())
	if progress.parts == nil {
		progress.parts = make([]uint64, (size+part-1)/part)
	}
	for i := 0; i < len(progress.parts) && ctx.Err() == nil; i++ {
		offset := uint64(i) * part
		whole := request{p.link, shipment, offset, min(part, size-offset)}
		if progress.parts[i] == whole.Size {
			continue
		}
		select {
		case s := <-p.idle:
			start = cmp.Or(start, time.Now())
			parts.Go(func() {
				if err := p.pullPart(ctx, s, whole, runs, progress, &progress.parts[i]); err != nil {
					fail(err)
				}
			})
		case <-ctx.Done():
		}
	}
	parts.Wait()
	if ctx.Err() == nil && lacking >= minPart {
		p.mu.Lock()
		defer p.mu.Unlock()
		rate := float64(lacking) / time.Since(start).Seconds()
		p.rate = 0.75*cmp.Or(p.rate, rate) + 0.25*rate
	}
	return context.Cause(ctx)
}

// pullPart pulls a part, of which it has some leading bytes, and goes on over a new connection if its own fails.
func (p *Puller) pullPart(
	ctx context.Context, s *stream, part request, runs [][]byte, progress *Progress, has *uint64,
) error {
	defer func() { p.idle <- s }()
	dials := 0
	for {
		reused, wait := s != nil, min(idleTimeout, p.timeout)
		if !reused {
			conn, err := p.dial()
			if err != nil {
				return err
			}
			s, wait = newStream(conn, p.timeout), p.timeout
			dials++
		}
		conn := s.conn
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		rest := request{part.Link, part.Shipment, part.Offset + *has, part.Size - *has}
		got, err := s.pull(rest, runs, &progress.filled, wait)
		if !stop() || err != nil {
			_ = conn.Close()
			s = nil
		}
		if err == nil || progress.Hashed {
			*has += got
		} else {
			progress.filled.Add(-int64(got))
		}
		if err == nil || ctx.Err() != nil || errors.Is(err, errRefused) || dials == tries {
			return err
		}
		if reused && errors.Is(err, os.ErrDeadlineExceeded) {
			p.closeIdle()
		}
	}
}

// closeIdle closes the connections that are not in use. Where one has died in silence, so have the others.
func (p *Puller) closeIdle() {
	for range Streams {
		select {
		case s := <-p.idle:
			if s != nil {
				_ = s.conn.Close()
			}
			p.idle <- nil
		default:
			return
		}
	}
}

// Rate returns the recent bytes a second of large passes, or zero.
func (p *Puller) Rate() float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rate
}

// Fill spreads bytes that came with their descriptors over the runs that a pull would have filled.
func Fill(runs [][]byte, inline []byte) {
	for _, run := range runs {
		inline = inline[copy(run, inline):]
	}
}
