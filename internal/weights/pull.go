package weights

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// roomTimeout is how long a pull waits for passes to leave a full arena.
	roomTimeout = 5 * time.Second
	// maxBreaks is how often a download asks again of a holder that broke off in the middle.
	maxBreaks = 8
	// verifying is the state of a download that no longer needs its source.
	verifying = "verifying"
)

// pull is one try at getting weights from another host: it checks the header, reserves, copies and
// verifies. It is wanted for as long as it is its download's. An error of the kind Invalid or Lost
// is the source's fault, and any other is this worker's.
type pull struct {
	d        *download
	source   *core.Peer
	shipment uint64
	inline   []byte
	header   string
	layout   *wire.Layout
	metadata wire.Metadata
	size     int64 // of the file
	progress *bulk.Progress
	cancel   context.CancelFunc // of the step that is under way
	next     *pull              // which begins when this one has ended
	ended    bool

	space     core.Space
	placed    bool
	lacksRoom bool
	inherited int64 // bytes that earlier pulls brought
}

func (d *download) beginPull(f *wire.GrantWeights) error {
	layout, err := d.source.Parse(&f.Pass)
	if err == nil {
		err = wire.CheckBatch(len(layout.Tensors), 1, layout.DescriptionSize(nil)+len(f.Header))
	}
	if err != nil {
		return err
	}
	p := &pull{
		d: d, source: d.source, shipment: f.Pass.ID, inline: bytes.Clone(f.Pass.Inline), cancel: func() {},
		header: f.Header, layout: layout, size: fileSize(f.Header, layout), progress: &bulk.Progress{Hashed: true},
	}
	p.space.Add(layout)
	previous := d.latest
	d.pull, d.latest, d.state = p, p, "reserving"
	if previous != nil && !previous.ended {
		previous.next = p
	} else {
		p.checkHeader()
	}
	return nil
}

// step runs slow work without the lock, and then the next step, unless the pull has failed or is not wanted.
func (p *pull) step(work func(context.Context) error, next func()) {
	var err error
	p.cancel = p.d.c.Go(func(ctx context.Context) { err = work(ctx) }, func() {
		if err != nil || p.d.pull != p {
			p.end(err)
		} else {
			next()
		}
	})
}

func (p *pull) checkHeader() {
	p.step(func(context.Context) (err error) {
		p.metadata, err = checkHeader(p.header, p.layout)
		if err != nil {
			return wire.Errorf(wire.Invalid, "%v", err)
		}
		return nil
	}, p.admit)
}

func (p *pull) admit() {
	d, memory := p.d, &p.d.c.Memory
	if span := p.space.Span; !memory.CanHold(span) {
		p.end(wire.Errorf(wire.TooLarge,
			"weights %s need %s, and the arena of worker %q holds at most %s; raise --arena and --cache",
			brief(d.hash), units.Size(span), d.c.Name, units.Size(memory.Limit)))
		return
	}
	d.refund()
	if err := d.f.charge(d.hash, p.size); err != nil {
		p.end(err)
		return
	}
	d.charged = p.size
	if old := d.remains; old != nil && old.header == p.header {
		d.remains = nil
		p.space, p.progress, p.placed = old.space, old.progress, true
		p.inherited = p.progress.Filled()
		p.copy()
		return
	}
	d.dropRemains()
	p.reserve(d.c.Now.Add(roomTimeout))
}

// reserve makes room by evicting copies, and failing that, tries again for a while.
// It does not join the arena's line, where it would hold back passes.
func (p *pull) reserve(deadline time.Time) {
	c := p.d.c
	if p.d.pull != p {
		p.end(nil)
		return
	}
	p.cancel = c.Memory.ReserveAsync(&p.space, true, func(why wire.Error) {
		p.placed, p.lacksRoom = why.Code == "", why.Code == wire.Full
		switch {
		case p.d.pull != p:
			p.end(nil)
		case p.placed:
			p.copy()
		case p.lacksRoom && p.d.f.evictForArena():
			p.reserve(deadline)
		case p.lacksRoom && c.Now.Before(deadline):
			p.awaitRoom(deadline, c.Memory.Used())
		default:
			p.end(why)
		}
	})
}

// awaitRoom tries again once less than used is, and at the deadline. Each try is reported as memory pressure.
func (p *pull) awaitRoom(deadline time.Time, used int64) {
	c := p.d.c
	c.After(tick, func() {
		if p.d.pull != p || c.Memory.Used() < used || !c.Now.Before(deadline) || p.d.f.evictForArena() {
			p.reserve(deadline)
		} else {
			p.awaitRoom(deadline, used)
		}
	})
}

func (p *pull) copy() {
	runs := p.d.c.Memory.Runs(&p.space)
	p.d.state = "pulling"
	p.step(func(ctx context.Context) error {
		if len(p.inline) > 0 {
			bulk.Fill(runs, p.inline)
		} else if err := p.source.Remote.(bulk.Transport).Pull(ctx, p.shipment, runs, p.progress); err != nil {
			return wire.Errorf(wire.Lost, "the bytes could not be pulled: %v", err)
		}
		return nil
	}, func() {
		p.d.state = verifying
		verify := func(ctx context.Context) error { return checkHash(ctx, p.d.hash, p.header, runs) }
		p.step(verify, func() { p.end(nil) })
	})
}

// end takes the outcome of a pull, into whose space nothing is writing.
func (p *pull) end(err error) {
	d, wanted := p.d, p.d.pull == p
	p.ended = true
	p.source.Tell(&wire.Release{Delivery: p.shipment})
	switch {
	case !p.placed, err == nil && wanted:
	case d.active() && p.progress.Filled() > 0 && !errors.Is(err, wire.Invalid):
		d.remains = p
	default:
		d.c.Memory.Free(p.space.Extents...)
	}
	switch {
	case !wanted:
	case err == nil:
		d.f.pulls++
		d.f.pulledBytes += uint64(p.layout.Bytes)
		held := d.c.Holds.Stamp(d.f.holder, &core.Pass{Layout: p.layout, Metadata: p.metadata}, p.space.Extents)
		d.f.keep(&file{hash: d.hash, header: p.header, held: held, from: p.source.Worker})
	case errors.Is(err, wire.Invalid) && p.inherited > 0:
		d.beginRound() // several pulls gave these bytes, so nobody can be blamed until one has given them all
	case errors.Is(err, wire.Invalid):
		d.skipSource(err, true)
	case errors.Is(err, wire.Lost):
		d.sourceBroke(err)
	default:
		d.fail(wire.AsError(err))
	}
	if p.next != nil {
		p.next.checkHeader()
	}
}

// sourceBroke goes on after the source of the current round was lost. One that was giving bytes is asked again.
func (d *download) sourceBroke(why error) {
	if p := d.pull; p == nil || p.progress.Filled() == p.inherited || d.breaks >= maxBreaks {
		d.skipSource(why, false)
		return
	}
	d.c.Log.Warn("a pull of weights broke off", "hash", d.hash, "holder", d.source.Worker, "cause", why)
	d.breaks++
	d.beginRound()
}

func (d *download) dropRemains() {
	if d.remains != nil {
		d.c.Memory.Free(d.remains.space.Extents...)
		d.remains = nil
	}
}

func (d *download) refund() {
	d.f.used -= d.charged
	d.charged = 0
}
