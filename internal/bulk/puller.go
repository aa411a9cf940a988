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
	// A pass is split among streams in parts of at least minPart bytes. A part has
	// at most maxPart, so that a huge pass does not keep the others waiting.
	minPart, maxPart = 512 << 10, 16 << 20
)

// Puller pulls over one link. Its methods may be called concurrently.
type Puller struct {
	link     uint64
	patience time.Duration
	dial     func() (net.Conn, error)
	idle     chan *stream // nil for one that is not connected

	mu   sync.Mutex
	rate float64
}

// NewPuller returns a puller that connects as it needs to. Whoever gives dial closes its connections when the link ends.
func NewPuller(link uint64, patience time.Duration, dial func() (net.Conn, error)) *Puller {
	p := &Puller{link: link, patience: patience, dial: dial, idle: make(chan *stream, Streams)}
	for range Streams {
		p.idle <- nil
	}
	return p
}

// Pull fills runs with a shipment's bytes, and counts in filled those that have
// come. When it returns, nothing is writing to them.
func (p *Puller) Pull(ctx context.Context, shipment uint64, runs [][]byte, filled *atomic.Int64) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var parts sync.WaitGroup
	var start time.Time
	size := total(runs)
	part := min(max((size+Streams-1)/Streams, minPart), maxPart)
	for offset := uint64(0); offset < size && ctx.Err() == nil; offset += part {
		select {
		case s := <-p.idle:
			start = cmp.Or(start, time.Now())
			parts.Go(func() {
				if err := p.pullPart(ctx, s, request{p.link, shipment, offset, min(part, size-offset)}, runs, filled); err != nil {
					fail(err)
				}
			})
		case <-ctx.Done():
		}
	}
	if parts.Wait(); ctx.Err() == nil && size >= minPart {
		p.mu.Lock()
		defer p.mu.Unlock()
		rate := float64(size) / time.Since(start).Seconds()
		p.rate = 0.75*cmp.Or(p.rate, rate) + 0.25*rate
	}
	return context.Cause(ctx)
}

// pullPart starts the part again on a new connection if its own breaks, but not if the sender is silent.
func (p *Puller) pullPart(ctx context.Context, s *stream, r request, runs [][]byte, filled *atomic.Int64) (err error) {
	defer func() { p.idle <- s }()
	for range 3 {
		if s == nil {
			conn, err := p.dial()
			if err != nil {
				return err
			}
			s = newStream(conn, p.patience)
		}
		conn := s.conn
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		if err = s.pull(r, runs, filled); !stop() || err != nil {
			_, s = conn.Close(), nil
		}
		if err == nil || ctx.Err() != nil || errors.Is(err, errRefused) || errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return err
}

// Rate returns the recent bytes a second of large passes, or zero.
func (p *Puller) Rate() float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rate
}
