package gpu

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// A wait polls without a pause for spinTime. After that it sleeps between polls
// for an eighth of the time it has waited, up to maxPause.
const (
	spinTime = 50 * time.Microsecond
	maxPause = time.Millisecond
)

// Record marks the work queued on stream so far. The stream must belong to the
// GPU's primary context.
func (d *Device) Record(stream cuda.Stream) (cuda.Event, error) {
	e, err := d.events.get()
	if err != nil {
		return nil, fmt.Errorf("create an event: %w", classify(err))
	}
	if err := d.ctx.Record(e.handle, native.Stream(stream)); err != nil {
		e.Release()
		return nil, fmt.Errorf("record an event on stream %#x: %w", uintptr(stream), classify(err))
	}
	return e, nil
}

// An eventPool lends each event to one user at a time, since a poll sees only
// the latest record.
type eventPool struct {
	ctx  *native.Context
	loss *loss

	mu   sync.Mutex
	all  []native.Event
	idle []*event
}

type event struct {
	pool   *eventPool
	handle native.Event
	lent   bool // guarded by pool.mu
}

func (p *eventPool) get() (*event, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		e := p.idle[n-1]
		p.idle = p.idle[:n-1]
		e.lent = true
		return e, nil
	}
	handle, err := p.ctx.NewEvent()
	if err != nil {
		return nil, err
	}
	p.all = append(p.all, handle)
	return &event{pool: p, handle: handle, lent: true}, nil
}

func (p *eventPool) close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var first error
	for _, handle := range p.all {
		first = cmp.Or(first, p.ctx.DestroyEvent(handle))
	}
	p.all, p.idle = nil, nil
	return first
}

func (e *event) Release() {
	e.pool.mu.Lock()
	defer e.pool.mu.Unlock()
	if !e.lent {
		panic("gpu: event released twice")
	}
	e.lent = false
	e.pool.idle = append(e.pool.idle, e)
}

func (e *event) Wait(ctx context.Context) error { return poll(ctx, e.pool.ctx, e.pool.loss, e.handle) }

// poll waits for an event. The driver's own wait cannot be cancelled.
func poll(ctx context.Context, gpu *native.Context, loss *loss, e native.Event) error {
	start := time.Now()
	for {
		if err := loss.err(); err != nil {
			return fmt.Errorf("wait for an event: %w", err)
		}
		done, err := gpu.Done(e)
		if err != nil {
			return fmt.Errorf("wait for an event: %w", classify(err))
		}
		if done {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if waited := time.Since(start); waited > spinTime {
			pause(waited / 8)
		}
	}
}

func pause(d time.Duration) {
	if d >= maxPause {
		time.Sleep(maxPause)
		return
	}
	// An idle Go runtime rounds a shorter sleep up to a millisecond. A signal
	// may cut this one short, which only brings the next poll forward.
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(d))), nil)
}
