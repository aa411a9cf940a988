package gpu

import (
	"cmp"
	"context"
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
	e, err := d.lendEvent()
	if err != nil {
		return nil, failed(err, "create an event")
	}
	if err := d.ctx.Record(e.handle, native.Stream(stream)); err != nil {
		e.Release()
		return nil, failed(err, "record an event on stream %#x", uintptr(stream))
	}
	return e, nil
}

// An eventPool lends each event to one user at a time, since a poll sees only
// the latest record.
type eventPool struct {
	mu   sync.Mutex
	all  []native.Event
	idle []*event
}

type event struct {
	d      *Device
	handle native.Event
	lent   bool // guarded by d.events.mu
}

func (d *Device) lendEvent() (*event, error) {
	p := &d.events
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		e := p.idle[n-1]
		p.idle = p.idle[:n-1]
		e.lent = true
		return e, nil
	}
	handle, err := d.ctx.NewEvent()
	if err != nil {
		return nil, err
	}
	p.all = append(p.all, handle)
	return &event{d: d, handle: handle, lent: true}, nil
}

func (p *eventPool) close(ctx *native.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var first error
	for _, handle := range p.all {
		first = cmp.Or(first, ctx.DestroyEvent(handle))
	}
	p.all, p.idle = nil, nil
	return first
}

func (e *event) Release() {
	e.d.events.mu.Lock()
	defer e.d.events.mu.Unlock()
	if !e.lent {
		panic("gpu: event released twice")
	}
	e.lent = false
	e.d.events.idle = append(e.d.events.idle, e)
}

func (e *event) Wait(ctx context.Context) error { return e.d.poll(ctx, e.handle) }

// poll waits for an event. The driver's own wait cannot be cancelled.
func (d *Device) poll(ctx context.Context, e native.Event) error {
	start := time.Now()
	for {
		if err := d.Err(); err != nil {
			return failed(err, "wait for an event")
		}
		if done, err := d.ctx.Done(e); done || err != nil {
			return failed(err, "wait for an event")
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
