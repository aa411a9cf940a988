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

	"github.com/cenkalti/backoff/v5"
)

const (
	// These bound how many connections a link may have. On a fabric, two hide each other's round trips.
	minStreams, maxStreams, fabricStreams = 4, 32, 2
	// tries is how many new connections a part gets.
	tries = 3
	// idleTimeout is how long a connection that has been idle may take to answer.
	// A firewall may have forgotten it, and a new one costs only a handshake.
	idleTimeout = 2 * time.Second
)

// A pass is split among streams in parts of at least minPart bytes. A part has
// at most maxPart, so that a huge pass does not keep the others waiting.
const minPart, maxPart = 512 << 10, 16 << 20

// Streams is how many connections a link has at most, if the smaller of its hosts has so many cores to encrypt with.
func Streams(cores int) int { return min(max(cores, minStreams), maxStreams) }

// Progress records which bytes of some runs have come. A pull that failed goes on
// from there if it is given the same runs again, even by another sender. The zero
// value has none. It serves one pull at a time.
type Progress struct {
	// Hashed says that the caller will check the bytes, so those that came without their trailer count too.
	Hashed bool

	filled   atomic.Int64
	partSize uint64
	parts    []uint64 // how many leading bytes each has
}

// Filled counts the bytes that have come. It may be called during a pull.
func (p *Progress) Filled() int64 { return p.filled.Load() }

// Transport moves the bytes of one peer's shipments to this host.
type Transport interface {
	// Pull fills runs with the bytes of a shipment, and records in progress those that
	// have come. When it returns, nothing may be writing to them.
	Pull(ctx context.Context, shipment uint64, runs [][]byte, progress *Progress) error
}

var errClosed = errors.New("the link has ended")

// Link says how a Puller reaches its peer.
type Link struct {
	ID      uint64
	Timeout time.Duration
	Cores   int // of the host that has fewer
	// Dial makes a connection. Whoever gives it closes those when the link ends, and then the Puller.
	Dial   func() (net.Conn, error)
	Fabric Fabric // nil unless the connections have one
}

// Puller pulls over one link. Its methods may be called concurrently.
type Puller struct {
	link   Link
	closed context.Context
	close  context.CancelFunc
	turns  chan struct{} // has an element for each part that is being pulled

	mu   sync.Mutex
	idle []*stream // the one that was used last comes last
	rate float64
}

// NewPuller returns a puller that connects as it needs to.
func NewPuller(link Link) *Puller {
	streams := Streams(link.Cores)
	if link.Fabric != nil {
		streams = fabricStreams
	}
	p := &Puller{link: link, turns: make(chan struct{}, streams)}
	p.closed, p.close = context.WithCancel(context.Background())
	return p
}

// Close ends the pulls, waits for their parts, and closes the connections.
func (p *Puller) Close() {
	p.close()
	for range cap(p.turns) {
		p.turns <- struct{}{}
	}
	p.closeIdle()
	for range cap(p.turns) {
		<-p.turns
	}
}

// Pull fills runs with those of a shipment's bytes that progress lacks. When it returns, nothing is writing to them.
func (p *Puller) Pull(ctx context.Context, shipment uint64, runs [][]byte, progress *Progress) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer context.AfterFunc(p.closed, func() { fail(errClosed) })()
	var parts sync.WaitGroup
	var start time.Time
	size := total(runs)
	lacking, streams := size-uint64(progress.Filled()), uint64(cap(p.turns))
	if progress.parts == nil {
		progress.partSize = min(max((size+streams-1)/streams, minPart), maxPart)
		progress.parts = make([]uint64, (size+progress.partSize-1)/progress.partSize)
	}
	for i := 0; i < len(progress.parts) && ctx.Err() == nil; i++ {
		offset := uint64(i) * progress.partSize
		whole := request{p.link.ID, shipment, offset, min(progress.partSize, size-offset)}
		if progress.parts[i] == whole.Size {
			continue
		}
		select {
		case p.turns <- struct{}{}:
			start = cmp.Or(start, time.Now())
			parts.Go(func() {
				defer func() { <-p.turns }()
				if err := p.pullPart(ctx, whole, runs, progress, &progress.parts[i]); err != nil {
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
func (p *Puller) pullPart(ctx context.Context, part request, runs [][]byte, progress *Progress, has *uint64) error {
	s, dials := p.takeIdle(), 0
	defer func() { p.keepIdle(s) }()
	for {
		reused, wait := s != nil, min(idleTimeout, p.link.Timeout)
		if !reused {
			fresh, err := p.connect(ctx)
			if err != nil {
				return err
			}
			s, wait = fresh, p.link.Timeout
			dials++
		}
		conn := s.conn
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		rest := request{part.Link, part.Shipment, part.Offset + *has, part.Size - *has}
		got, err := s.pull(rest, runs, &progress.filled, wait)
		if !stop() || err != nil {
			s.close()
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

// connect keeps trying for as long as the link may be silent, and so rides out a short partition.
func (p *Puller) connect(ctx context.Context) (*stream, error) {
	pauses := &backoff.ExponentialBackOff{
		InitialInterval: 50 * time.Millisecond, Multiplier: 2, MaxInterval: time.Second,
	}
	try := func() (*stream, error) { return p.connectOnce(ctx) }
	return backoff.Retry(ctx, try, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(p.link.Timeout))
}

func (p *Puller) connectOnce(ctx context.Context) (*stream, error) {
	if p.closed.Err() != nil {
		return nil, backoff.Permanent(errClosed)
	}
	conn, err := p.link.Dial()
	if err != nil {
		return nil, err
	}
	s := newStream(conn, p.link.Timeout)
	if p.link.Fabric != nil {
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err := s.join(p.link.Fabric); err != nil {
			s.close()
			return nil, err
		}
	}
	return s, nil
}

// takeIdle returns the connection that was used last, or nil.
func (p *Puller) takeIdle() (s *stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		s, p.idle = p.idle[n-1], p.idle[:n-1]
	}
	return s
}

func (p *Puller) keepIdle(s *stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s != nil {
		p.idle = append(p.idle, s)
	}
}

// closeIdle closes the connections that are not in use. Where one has died in silence, so have the others.
func (p *Puller) closeIdle() {
	for s := p.takeIdle(); s != nil; s = p.takeIdle() {
		s.close()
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
