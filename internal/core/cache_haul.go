package core

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// roomPatience is how long a pull waits for passes to leave a full arena.
const roomPatience = 5 * time.Second

// verifying is the state of a download that no longer needs its source.
const verifying = "verifying"

// haul is one try at pulling weights from another host. Its goroutine owns the
// space until it ends. The haul is wanted for as long as it is its download's.
type haul struct {
	source   *Peer
	shipment uint64
	inline   []byte
	header   string
	layout   *wire.Layout
	size     int64 // of the file
	progress *bulk.Progress
	ended    chan struct{}
	cancel   context.CancelFunc

	space     space
	placed    bool
	crowded   bool  // it waits for room in the arena
	inherited int64 // bytes that earlier hauls brought
}

func (c *Core) beginHaul(d *download, f *wire.GrantWeights) error {
	layout, err := wire.ParseLayout(f.Pass.Table)
	if err == nil {
		err = wire.CheckBatch(len(layout.Tensors), 1, layout.DescriptionSize(nil)+len(f.Header))
	}
	if err != nil {
		return err
	} else if n := int64(len(f.Pass.Inline)); n > 0 && n != layout.Bytes {
		return wire.Errorf(wire.Invalid, "a pass of %d bytes came with %d", layout.Bytes, n)
	}
	ctx, cancel := context.WithCancel(c.closing)
	h := &haul{
		source: d.source, shipment: f.Pass.ID, inline: bytes.Clone(f.Pass.Inline),
		header: f.Header, layout: layout, size: fileSize(f.Header, layout), cancel: cancel,
		progress: &bulk.Progress{Hashed: true}, ended: make(chan struct{}),
	}
	h.space.add(layout)
	previous := d.latest
	d.haul, d.latest, d.state = h, h, "reserving"
	c.reservers.Go(func() {
		defer close(h.ended)
		defer cancel()
		if previous != nil {
			<-previous.ended
		}
		metadata, err := c.runHaul(ctx, d, h)
		c.lock()
		defer c.unlock()
		if !c.closed {
			c.endHaul(d, h, metadata, err)
		}
	})
	return nil
}

// runHaul reserves, pulls and verifies, without the lock. An error of the kind
// Invalid or Lost is the source's fault, and any other is this worker's.
func (c *Core) runHaul(ctx context.Context, d *download, h *haul) (wire.Metadata, error) {
	locked := func(f func() error) error {
		c.lock()
		defer c.unlock()
		if c.closed || d.haul != h {
			return context.Canceled
		}
		return f()
	}
	metadata, err := describesWeights(h.header, h.layout)
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "%v", err)
	}
	if err := locked(func() error { return c.admitHaul(d, h) }); err != nil {
		return nil, err
	} else if err := c.reserveHaul(ctx, h, locked); err != nil {
		return nil, err
	}
	var runs [][]byte
	if err := locked(func() error { d.state, h.crowded, runs = "pulling", false, c.runsOf(&h.space); return nil }); err != nil {
		return nil, err
	}
	if inline := h.inline; len(inline) > 0 {
		for _, run := range runs {
			inline = inline[copy(run, inline):]
		}
	} else if err := h.source.pull(ctx, h.shipment, runs, h.progress); err != nil {
		return nil, wire.Errorf(wire.Lost, "the bytes could not be pulled: %v", err)
	}
	if err := locked(func() error { d.state = verifying; return nil }); err != nil {
		return nil, err
	}
	return metadata, hashesTo(ctx, d.hash, h.header, runs)
}

func (c *Core) admitHaul(d *download, h *haul) error {
	if span := arena.Span(h.space.items); span > c.arenaLimit && c.config.Arena.SpillDir == "" {
		return wire.Errorf(wire.TooLarge, "weights %s need %s, and the arena of worker %q holds at most %s; raise --arena and --cache",
			brief(d.hash), units.Size(span), c.config.Name, units.Size(c.arenaLimit))
	}
	c.refundCache(d)
	err := c.chargeCache(d.hash, h.size)
	if err != nil {
		return err
	}
	d.charged = h.size
	c.inheritRemains(d, h)
	return nil
}

// reserveHaul makes room by evicting copies, and failing that, waits a little.
func (c *Core) reserveHaul(ctx context.Context, h *haul, locked func(func() error) error) error {
	for began := time.Now(); !h.placed; {
		err := c.arena.ReserveNow(ctx, h.space.items, h.space.extents)
		if h.placed = err == nil; h.placed {
			return nil
		} else if !errors.Is(err, arena.ErrFull) {
			return wire.Errorf(wire.NoMemory, "worker %q: %v", c.config.Name, err)
		}
		evicted := false
		if err := locked(func() error {
			c.recallLeases()
			if h.crowded, evicted = true, c.evictWeights(1, "to make room in the arena"); !evicted && time.Since(began) > roomPatience {
				return c.noRoom(&h.space)
			}
			return nil
		}); err != nil {
			return err
		} else if !evicted {
			time.Sleep(cacheTick / 10)
		}
	}
	return nil
}

// endHaul takes the outcome of a haul, into whose space nothing is writing.
func (c *Core) endHaul(d *download, h *haul, metadata wire.Metadata, err error) {
	c.tell(&h.source.party, &wire.Release{Delivery: h.shipment})
	switch {
	case !h.placed, err == nil && d.haul == h:
	case c.downloading(d) && h.progress.Filled() > 0 && !errors.Is(err, wire.Invalid):
		d.remains = h
	default:
		c.arena.Free(h.space.extents)
	}
	switch {
	case d.haul != h:
	case err == nil:
		c.cache.pulls++
		c.remote.bytes += uint64(h.layout.Bytes)
		g := grip{&pass{layout: h.layout, metadata: metadata}, c.stamp(c.cache.holder, h.layout, h.space.extents)}
		c.keepWeights(&weights{hash: d.hash, header: h.header, grip: g, from: h.source.worker})
	case errors.Is(err, wire.Invalid):
		c.refuseCorrupt(d, h, err)
	case errors.Is(err, wire.Lost):
		c.sourceBroke(d, err)
	default:
		c.failDownload(d, wire.AsError(err))
	}
}
