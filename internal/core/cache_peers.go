package core

import (
	"github.com/tensorferry/tensorferry/internal/wire"
)

// handleWeights handles the frames about weights that only a peer may send.
func (c *Core) handleWeights(from *party, f wire.Frame) error {
	var p *Peer
	for _, linked := range c.peers {
		if &linked.party == from {
			p = linked
		}
	}
	if p == nil {
		return wire.Errorf(wire.Invalid, "%s may not send a %s frame", from.name, wire.Name(f))
	}
	switch f := f.(type) {
	case *wire.SeekWeights:
		if err := wire.CheckHash(f.Hash); err != nil {
			return err
		}
		c.tell(from, &wire.HaveWeights{ID: f.ID, Hash: f.Hash, Stock: c.stockFor(from, f.Hash)})
		if d := c.cache.downloads[f.Hash]; d != nil && d.source == nil {
			d.stocks[p] = wire.StockSeeking // whatever it answered before it began
		}
	case *wire.HaveWeights:
		if d := c.inRound(f.Hash, f.ID); d != nil && d.source == nil {
			delete(d.pending, p)
			d.stocks[p] = f.Stock
			c.chooseHolder(d)
		}
	case *wire.WeightsProgress:
		if d := c.inRound(f.Hash, f.ID); d != nil && d.source == p && !p.far {
			d.heard, d.done, d.total = c.now, min(f.Done, f.Total), f.Total
		}
	case *wire.GrantWeights:
		return c.receiveWeights(p, f)
	case *wire.DoubtWeights:
		if w := c.cache.copies[f.Hash]; w != nil && !w.doubted {
			c.recheck(w)
		}
	}
	return nil
}

// inRound returns the download that a frame is for, unless the frame is late.
func (c *Core) inRound(hash string, id uint64) *download {
	if d := c.cache.downloads[hash]; d != nil && d.id == id {
		return d
	}
	return nil
}

func (c *Core) receiveWeights(p *Peer, f *wire.GrantWeights) error {
	d := c.inRound(f.Hash, f.ID)
	switch {
	case d == nil || d.source != p || d.haul != nil:
		if f.Error.Code == "" {
			c.tell(&p.party, &wire.Release{Delivery: f.Pass.ID})
		}
	case f.Error.Code != "" && d.stocks[p] != wire.StockHeld:
		d.detours++
		c.beginRound(d)
	case f.Error.Code != "":
		c.skipHolder(d, f.Error, false)
	case p.far:
		return c.beginHaul(d, f)
	default: // these are the very bytes that the peer has verified
		if err := wire.CheckWeightsHeader(f.Header); err != nil {
			return err
		}
		safety, err := c.borrow(p, &f.Pass)
		if err != nil {
			return err
		}
		c.cache.borrows++
		c.completeDownload(d, safety, f.Header)
		c.release(safety, nil)
	}
	return nil
}
