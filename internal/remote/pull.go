package remote

import (
	"bytes"
	"context"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// pull is one delivery's tensors on their way into the arena.
type pull struct {
	link      *link
	key       uint64
	shipments []uint64 // the peer's holds, each of which could serve it
	inline    []byte
	layout    *wire.Layout
	space     core.Space
	queues    []*queue // that wait for it
	users     int      // arrivals
	cancel    context.CancelFunc

	noWait, begun, placed, ended bool
	held                         core.Hold // once it has ended well
	failure                      wire.Error
}

var errUnwanted = wire.Errorf(wire.Cancelled, "nobody waits for the tensors any more")

// pullFor joins the pull of the same tensors if there is one, so that a fan-out crosses once.
func (l *link) pullFor(d *wire.Delivery) (*pull, error) {
	layout, err := l.peer.Parse(d)
	if err != nil {
		return nil, err
	}
	p := l.pulls[d.Key]
	if p == nil || p.failure.Code != "" || !bytes.Equal(p.layout.Table.Specs, layout.Table.Specs) ||
		!bytes.Equal(p.layout.Table.Names, layout.Table.Names) {
		p = &pull{link: l, key: d.Key, layout: layout, inline: bytes.Clone(d.Inline)}
		p.space.Add(layout)
		if d.Key != 0 {
			l.pulls[d.Key] = p
		}
	}
	if p.ended {
		l.peer.Tell(&wire.Release{Delivery: d.ID})
	} else {
		p.shipments = append(p.shipments, d.ID)
	}
	return p, nil
}

// begin starts the pull unless it has begun, and reports whether it needs no more space.
func (p *pull) begin() bool {
	if memory := &p.link.f.c.Memory; !p.begun {
		p.begun = true
		if memory.TryReserve(&p.space) {
			p.reserved(wire.Error{})
		} else {
			p.cancel = memory.ReserveAsync(&p.space, p.noWait, p.reserved)
		}
	}
	return p.placed || p.ended
}

func (p *pull) reserved(why wire.Error) {
	c := p.link.f.c
	p.placed = why.Code == ""
	if !p.placed || p.users == 0 {
		p.end(why)
		return
	}
	p.wakeQueues()
	runs, shipment := c.Memory.Runs(&p.space), p.shipments[0]
	if int64(len(p.inline)) == p.layout.Bytes {
		bulk.Fill(runs, p.inline)
		p.end(wire.Error{})
		return
	}
	var err error
	p.cancel = c.Go(func(ctx context.Context) { err = p.link.Pull(ctx, shipment, runs, new(bulk.Progress)) }, func() {
		if err != nil {
			why = wire.Errorf(wire.Lost,
				"worker %q could not pull the bytes from worker %q: %v", c.Name, p.link.peer.Worker, err)
		}
		p.end(why)
	})
}

// end takes the outcome of a pull, into whose space nothing is writing, and releases its source.
func (p *pull) end(failure wire.Error) {
	f := p.link.f
	p.ended, p.failure = true, failure
	if failure.Code == "" && p.users > 0 {
		p.held = f.c.Holds.Stamp(f.c.Holds.Transit, &core.Pass{Layout: p.layout}, p.space.Extents)
		f.pulledBytes += uint64(p.layout.Bytes)
	} else if p.placed {
		f.c.Memory.Free(p.space.Extents...)
	}
	for _, shipment := range p.shipments {
		p.link.peer.Tell(&wire.Release{Delivery: shipment})
	}
	p.inline, p.space, p.shipments = nil, core.Space{}, nil
	p.wakeQueues()
}

func (p *pull) wakeQueues() {
	for _, q := range p.queues {
		p.link.f.due.Add(q)
	}
}

// release ends one arrival's use of the pull. After the last, the pull is given up or its tensors are let go.
func (p *pull) release() {
	p.users--
	if p.users > 0 {
		return
	}
	if p.link.pulls[p.key] == p {
		delete(p.link.pulls, p.key)
	}
	switch {
	case p.ended:
		p.link.f.c.Holds.Release(p.held)
	case p.begun:
		p.cancel()
	default:
		p.end(errUnwanted)
	}
}
