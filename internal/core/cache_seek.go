package core

import (
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// A round asks every worker whether it has the weights, and then one of them for
// the weights. No coordinator takes part.
//
// Workers of one host that look at once must pull once. So one that is pulling is
// waited for, and of those that are seeking, the one whose name sorts first. A worker
// that waits for another turns away those who wait for it, so waits form no cycle.

const (
	// nearPatience is how long a far holder is passed over for a worker that may be on this host.
	nearPatience   = 2 * time.Second
	answerPatience = 10 * time.Second
	maxDetours     = 8
)

type round struct {
	id        uint64         // of its frames
	heard     time.Time      // when it began, or its source last spoke
	listed    bool           // its questions have been put, or wait for their links
	pending   map[*Peer]bool // yet to answer; true once asked
	unreached map[string]string
	stocks    map[*Peer]wire.Stock

	source      *Peer // once it has been chosen
	state       string
	done, total int64 // as a source on this host reports them
	haul        *haul // from one on another host
}

func (r *round) progress() (done, total int64) {
	if h := r.haul; h != nil {
		return h.size - h.layout.Bytes + h.progress.Filled(), h.size
	}
	return r.done, r.total
}

func (c *Core) beginRound(d *download) {
	c.endRound(d)
	id := c.nextID()
	d.round = round{id: id, heard: c.now, pending: make(map[*Peer]bool), unreached: make(map[string]string), stocks: make(map[*Peer]wire.Stock)}
	c.reservers.Go(func() {
		workers := c.config.Neighbours()
		c.lock()
		defer c.unlock()
		if c.closed || d.id != id {
			return
		}
		for name, p := range c.peers { // a link can outlive the pool's news of it
			if p.up {
				workers = append(workers, name)
			}
		}
		for _, worker := range workers {
			if d.skipped[worker] == "" {
				d.pending[c.peer(worker)] = false
			}
		}
		d.listed = true
		c.askLinked(d)
		c.chooseHolder(d)
	})
}

func (c *Core) endRound(d *download) {
	if d.haul != nil {
		d.haul.cancel()
	} else if d.source != nil {
		c.tell(&d.source.party, &wire.Cancel{ID: d.id})
	}
	delete(c.cache.dialling, d)
	d.round = round{}
}

// askLinked puts a round's question to the peers that are up and have not had it.
func (c *Core) askLinked(d *download) {
	delete(c.cache.dialling, d)
	for p, asked := range d.pending {
		if !p.up {
			c.cache.dialling[d] = struct{}{}
		} else if !asked {
			d.pending[p] = true
			c.tell(&p.party, &wire.SeekWeights{ID: d.id, Hash: d.hash})
		}
	}
}

// stockFor is what a peer may expect of this worker.
func (c *Core) stockFor(p *party, hash string) wire.Stock {
	switch d := c.cache.downloads[hash]; {
	case c.cache.copies[hash] != nil:
		return wire.StockHeld
	case d == nil || p.far || d.source != nil && !d.source.far:
		return wire.StockNone
	case d.source == nil:
		return wire.StockSeeking
	}
	return wire.StockPulling
}

// merit ranks a peer as a source; zero is none.
type merit int

const (
	heldFar merit = iota + 1
	soughtNear
	pulledNear
	heldNear
)

func (c *Core) meritOf(d *download, p *Peer) merit {
	switch stock := d.stocks[p]; {
	case d.skipped[p.worker] != "":
	case stock == wire.StockHeld && p.far:
		return heldFar
	case stock == wire.StockHeld:
		return heldNear
	case p.far || d.detours >= maxDetours:
	case stock == wire.StockPulling:
		return pulledNear
	case stock == wire.StockSeeking && p.worker < c.config.Name:
		return soughtNear
	}
	return 0
}

// chooseHolder asks the best peer for the weights, unless a better one may yet answer.
func (c *Core) chooseHolder(d *download) {
	if !d.listed || d.source != nil {
		return
	}
	var source *Peer
	var best merit
	for p := range d.stocks {
		if m := c.meritOf(d, p); m > best || m == best && m == soughtNear && p.worker < source.worker {
			source, best = p, m
		}
	}
	waited, nearPending := c.now.Sub(d.heard), false
	for p := range d.pending {
		nearPending = nearPending || !p.far
	}
	switch {
	case source == nil && (len(d.pending) == 0 || waited > answerPatience):
		c.failDownload(d, c.nobodyHas(d))
	case source == nil, best < pulledNear && nearPending && waited < nearPatience:
	default:
		d.source, d.state, d.heard = source, "asking", c.now
		c.tell(&source.party, &wire.Weights{ID: d.id, Hash: d.hash})
		for r := range d.waiters.All() {
			if r.party.isPeer && !source.far {
				c.endRequest(r)
				c.denyWeights(r.party, r.id, d.hash, wire.Errorf(wire.NotFound, "it waits for another worker itself"))
			}
		}
	}
}

func (c *Core) nobodyHas(d *download) wire.Error {
	if troubles := d.troubles(); len(troubles) > 0 {
		return wire.Errorf(wire.NotFound, "no worker could give weights %s: %s", d.hash, strings.Join(troubles, "; "))
	}
	return wire.Errorf(wire.NotFound, "no worker has weights %s", d.hash)
}

// skipHolder goes on without the source of the current round.
func (c *Core) skipHolder(d *download, why error, corrupt bool) {
	d.skipped[d.source.worker] = "it was skipped: " + clip(why.Error())
	if c.noteFault(d.hash, d.source.worker, why, corrupt); corrupt {
		c.tell(&d.source.party, &wire.DoubtWeights{Hash: d.hash})
	}
	c.beginRound(d)
}

// cachePeerDown is called when a link has ended, or could not be made.
func (c *Core) cachePeerDown(p *Peer, why wire.Error) {
	for _, d := range c.cache.downloads {
		if d.source == p && d.state != verifying {
			c.sourceBroke(d, why)
			continue
		} else if c.redial(d, p) {
			continue
		} else if _, pending := d.pending[p]; pending {
			d.unreached[p.worker] = why.Message
		}
		delete(d.pending, p)
		delete(d.stocks, p)
		c.chooseHolder(d)
	}
}
