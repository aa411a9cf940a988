package sender

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Grace is how long a cancelled call waits for the worker to say what came of
// it, and why it was waiting.
const Grace = 500 * time.Millisecond

// Sender keeps the open sends of one connection.
type Sender struct {
	// Await, if set before use, is how to wait for the worker: see sock.Pump.
	Await func(ctx context.Context, done func() bool, sleep func())
	// Log, if set before use, takes the place of slog's default logger.
	Log *slog.Logger

	worker string
	post   func(wire.Frame)
	lastID atomic.Uint64

	mu    sync.Mutex
	open  map[uint64]*Receipt
	waits waits
	err   wire.Error // set by Fail
}

// NewSender returns a sender that reaches the named worker through post. The
// worker's answers go to Handle, which post may call.
func NewSender(worker string, post func(wire.Frame)) *Sender {
	s := &Sender{worker: worker, post: post, open: make(map[uint64]*Receipt)}
	s.waits.asked = make(map[uint64]chan<- string)
	return s
}

// NextID returns an id that no other request of the connection has.
func (s *Sender) NextID() uint64 { return s.lastID.Add(1) }

// Refused returns the receipt of a send that never began.
func (s *Sender) Refused(err error) *Receipt {
	failure := &wire.Progress{Step: wire.Done, Error: wire.AsError(err)}
	r := &Receipt{sender: s, phase: aborted, accepted: failure, done: failure}
	if err == context.Canceled || err == context.DeadlineExceeded {
		r.cause = err
		failure.Error = wire.Errorf(wire.Cancelled, "nothing was sent")
	}
	return r
}

// Begin posts b.Frame, giving it an id if it has none. If written, the bytes
// are in place already; otherwise the caller must go on to call Write. The
// send is given up if ctx ends before it is accepted.
func (s *Sender) Begin(ctx context.Context, b *Batch, written bool) *Receipt {
	if b.Frame.ID == 0 {
		b.Frame.ID = s.NextID()
	}
	r := &Receipt{sender: s, id: b.Frame.ID, wantDone: b.Frame.WantDone, total: b.Bytes, places: &b.places}
	r.quiet = b.Frame.Quiet
	r.routes = slices.Grow(r.few[:0], len(b.Frame.Passes))
	for i := range b.Frame.Passes {
		pass := &b.Frame.Passes[i]
		for _, to := range pass.To {
			r.routes = append(r.routes, route{i, to, false})
		}
		if len(pass.Enclosed) > 0 {
			r.routes = append(r.routes, route{i, "a graph", false})
		}
		if pass.Key != "" {
			r.routes = append(r.routes, route{i, pass.Key, true})
		}
	}
	if written {
		r.phase = committed
		r.copied.Store(b.Bytes)
	}
	s.mu.Lock()
	err := s.err
	if err.Code == "" {
		s.open[r.id] = r
		s.watch(r)
	}
	s.mu.Unlock()
	if err.Code != "" {
		return s.Refused(err)
	}
	s.post(&b.Frame)
	if ctx.Done() != nil {
		r.mu.Lock()
		if r.accepted == nil {
			r.stop = context.AfterFunc(ctx, func() { r.giveUp(ctx.Err()) })
		}
		r.mu.Unlock()
	}
	return r
}

// A Copier completes a target that has its Places, Copied and Soon, and copies a batch's
// sources there. When it returns, none of its copies may be in flight.
type Copier func(context.Context, Target) error

// Write waits for a send's reservation, fills it and commits it, or aborts.
func (s *Sender) Write(ctx context.Context, r *Receipt, fill Copier) {
	_ = r.await(context.Background(), func() bool { return r.reserved || r.phase != unwritten })
	if r.phase != unwritten {
		r.mu.Unlock()
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r.phase = writing
	r.cancel = cancel
	r.mu.Unlock()

	err := fill(ctx, Target{Places: *r.places, Copied: &r.copied, Soon: func() { s.post(&wire.Soon{ID: r.id}) }})

	// The frame goes first: once Staged returns, the caller may close the client.
	r.mu.Lock()
	if r.cause == nil && r.accepted == nil {
		r.cause = err
	}
	ok := r.cause == nil && r.accepted == nil
	r.mu.Unlock()
	if ok {
		s.post(&wire.Commit{ID: r.id})
	} else {
		s.post(&wire.Abort{ID: r.id})
	}
	r.mu.Lock()
	r.cancel = nil
	r.phase = aborted
	if ok {
		r.phase = committed
	}
	gaveUp := r.cause != nil
	r.unlock()
	if gaveUp {
		r.withdraw(ok)
	}
}

// giveUp ends a send whose context has ended.
func (r *Receipt) giveUp(cause error) {
	r.mu.Lock()
	if r.accepted != nil || r.cause != nil {
		r.mu.Unlock()
		return
	}
	was := r.phase
	r.cause = cause
	if was == unwritten {
		r.phase = aborted
	}
	r.unlock()
	if was == unwritten {
		r.sender.post(&wire.Abort{ID: r.id})
	}
	if was != writing { // else Write does this, when its copies have ended
		r.withdraw(was == committed)
	}
}

// withdraw makes sure that a send which was given up gets an answer.
func (r *Receipt) withdraw(committed bool) {
	if committed {
		r.sender.post(&wire.Cancel{ID: r.id, UnlessAccepted: true})
	}
	time.AfterFunc(Grace, func() {
		r.mu.Lock()
		defer r.unlock()
		if r.accepted == nil {
			r.accepted = r.unanswered(wire.Errorf(wire.Cancelled, "worker %q does not answer", r.sender.worker))
		}
	})
}

// unanswered is the answer that stands in for the worker's.
func (r *Receipt) unanswered(e wire.Error) *wire.Progress {
	if r.phase == unwritten || r.phase == aborted {
		return &wire.Progress{Error: e}
	}
	p := &wire.Progress{Failures: make([]wire.Failure, len(r.routes))}
	for i := range p.Failures {
		p.Failures[i] = wire.Failure{Route: i, Unknown: true, Error: e}
	}
	if r.accepted != nil {
		p.Failures = slices.Concat(p.Failures, r.accepted.Failures) // what had failed stays failed
	}
	return p
}

// Handle takes a frame from the worker, and reports whether it was for an open
// send. It keeps a Progress frame.
func (s *Sender) Handle(f wire.Frame) bool {
	switch f := f.(type) {
	case *wire.Reserved:
		r := s.find(f.ID, 0)
		if r != nil {
			r.mu.Lock()
			if r.phase == unwritten && !r.reserved { // else the batch's memory is not ours
				*r.places = append((*r.places)[:0], f.Places...)
				r.reserved = true
			}
			r.unlock()
		}
		return r != nil
	case *wire.Progress:
		r := s.find(f.ID, f.Step)
		if r != nil && f.Step >= wire.Accepted {
			r.mu.Lock()
			r.answer(f, f.Step == wire.Done)
		}
		return r != nil
	case *wire.Reply:
		return s.takeExplanation(f)
	}
	return false
}

// find returns an open send, and forgets it if step is its last.
func (s *Sender) find(id uint64, step wire.Step) *Receipt {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.open[id]
	if r != nil && step >= wire.Accepted {
		r.waiting.Remove()
	}
	if r != nil && (step == wire.Done || step == wire.Accepted && !r.wantDone) {
		delete(s.open, id)
	}
	return r
}

// answer records the step accepted, or done, and releases r.mu.
func (r *Receipt) answer(p *wire.Progress, done bool) {
	if r.accepted == nil {
		r.accepted = p
	}
	if done {
		r.done = p
	}
	if r.stop != nil {
		r.stop()
	}
	if r.cancel != nil {
		r.cancel()
	}
	// An answer before any write is a failure. The worker may have reserved
	// space meanwhile, and keeps it until an Abort says that nobody will write it.
	abort := r.phase == unwritten
	if abort {
		r.phase = aborted
	}
	r.unlock()
	if abort {
		go r.sender.post(&wire.Abort{ID: r.id})
	}
}

// Fail ends every open send, and refuses later ones, because the connection
// has ended.
func (s *Sender) Fail(err error) {
	s.mu.Lock()
	open := s.open
	s.waits.stop()
	s.open = nil
	if s.err.Code == "" {
		s.err = wire.AsError(err)
	}
	s.mu.Unlock()
	for _, r := range open {
		r.mu.Lock()
		r.answer(r.unanswered(wire.AsError(err)), true)
	}
}
