package sender

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Receipt follows a send through its three answers. Its methods may be called
// from any goroutine, in any order and more than once. The context that they
// take bounds only the wait; it does not affect the send.
type Receipt struct {
	sender   *Sender
	id       uint64
	wantDone bool
	routes   []route
	few      [1]route
	total    int64
	copied   atomic.Int64

	since   time.Time
	waiting fifo.Node[*Receipt] // under the sender's lock

	mu       sync.Mutex
	changed  chan struct{} // closed at the next change; nil while nobody waits
	phase    phase
	places   *wire.Places // in the batch
	reserved bool
	quiet    bool  // the worker may keep the step accepted back
	cause    error // why this side gave up, if it did
	stop     func() bool
	cancel   context.CancelFunc // of the copy
	accepted *wire.Progress
	done     *wire.Progress
}

type route struct {
	pass int
	to   string
	key  bool
}

func (s *Sender) address(r route) string {
	if r.key {
		return s.worker + "/" + r.to
	}
	return r.to
}

// phase is what this side has done with the reserved space.
type phase uint8

const (
	unwritten phase = iota
	writing
	committed
	aborted
)

// Staged returns once the sources may change. If the send failed before they
// were copied, it says why. If it returns ctx's own error unwrapped, they may
// still be in use.
func (r *Receipt) Staged(ctx context.Context) error {
	r.awaitWriter(ctx)
	staged := func() bool { return r.phase == committed || r.phase == aborted && r.accepted != nil }
	if err := r.await(ctx, staged); err != nil {
		return err
	}
	defer r.mu.Unlock()
	if r.phase == committed {
		return nil
	}
	return r.report(r.accepted)
}

// Accepted returns once every destination has queued its pass or failed; the
// producer may then exit. Unless all are ok, the error is a *SendError.
func (r *Receipt) Accepted(ctx context.Context) error {
	r.mu.Lock()
	hurry := r.quiet && r.accepted == nil
	r.quiet = false
	r.mu.Unlock()
	if hurry {
		r.sender.post(&wire.Hurry{ID: r.id})
	}
	return r.result(ctx, &r.accepted)
}

// Done returns once every pass has been finished by a consumer or has failed.
// A published pass is done when its key goes. Unless all destinations are ok,
// the error is a *SendError.
func (r *Receipt) Done(ctx context.Context) error {
	return r.result(ctx, &r.done)
}

// Cancel withdraws the passes that no consumer has, and drops the keys that
// the send published. It is a request: Done tells what came of it.
func (r *Receipt) Cancel() {
	r.sender.post(&wire.Cancel{ID: r.id})
}

// Copied returns how many of the send's bytes are in the arena, and how many
// it has.
func (r *Receipt) Copied() (done, total int64) {
	return r.copied.Load(), r.total
}

func (r *Receipt) result(ctx context.Context, answer **wire.Progress) error {
	r.awaitWriter(ctx)
	if err := r.await(ctx, func() bool { return *answer != nil && r.phase >= committed }); err != nil {
		return err
	}
	defer r.mu.Unlock()
	return r.report(*answer)
}

// awaitWriter waits, without polling, while another goroutine has the send's
// bytes to write: that one needs the processor.
func (r *Receipt) awaitWriter(ctx context.Context) {
	written := func() bool { return r.phase >= committed }
	r.mu.Lock()
	wait := r.sender.Await != nil && !written()
	r.mu.Unlock()
	if wait {
		r.sender.Await(ctx, nil, func() { r.sleepUnlocked(ctx, written) })
	}
}

// sleepUnlocked is sleep, but returns without r.mu, for a caller who will check again.
func (r *Receipt) sleepUnlocked(ctx context.Context, ready func() bool) {
	if r.sleep(ctx, ready) == nil {
		r.mu.Unlock()
	}
}

// await waits for a condition, and returns with r.mu held unless it fails.
func (r *Receipt) await(ctx context.Context, ready func() bool) error {
	r.mu.Lock()
	if ready() {
		return nil
	}
	r.mu.Unlock()
	if r.sender.Await != nil {
		r.sender.Await(ctx, func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return ready()
		}, func() { r.sleepUnlocked(ctx, ready) })
	}
	return r.sleep(ctx, ready) // every condition, once true, stays so
}

func (r *Receipt) sleep(ctx context.Context, ready func() bool) error {
	r.mu.Lock()
	for !ready() {
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		changed := r.changed
		r.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
		r.mu.Lock()
	}
	return nil
}

// unlock releases r.mu after a change.
func (r *Receipt) unlock() {
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
	r.mu.Unlock()
}

func (r *Receipt) report(p *wire.Progress) error {
	if p.Error.Code == "" && len(p.Failures) == 0 {
		return nil
	}
	whole := r.explain(p.Error)
	if len(r.routes) == 0 {
		return whole
	}
	outcomes := make([]Outcome, len(r.routes))
	for i, route := range r.routes {
		outcomes[i] = Outcome{Pass: route.pass, To: r.sender.address(route), Result: OK}
		if whole != nil {
			outcomes[i].Result = Failed
			outcomes[i].Err = whole
		}
	}
	for _, f := range p.Failures {
		if f.Route < len(outcomes) {
			o := &outcomes[f.Route]
			o.Result = Failed
			o.Err = r.explain(f.Error)
			if f.Unknown {
				o.Result = Unknown
			}
		}
	}
	return &SendError{outcomes}
}

// explain adds this side's reason to a failure that came of its giving up.
func (r *Receipt) explain(e wire.Error) error {
	if r.cause != nil && (e.Code == wire.Cancelled || e.Code == wire.Full) {
		return fmt.Errorf("%w: %w", r.cause, e)
	}
	return e.Err()
}
