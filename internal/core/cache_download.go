package core

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// download gets weights for all who wait for them, and lasts as long as anyone
// does. It goes in rounds, each of which tries one peer.
type download struct {
	hash      string
	waiters   fifo.List[*request] // clients, and peers on this host
	operation events.Operation
	timer     *time.Timer

	round
	resumption
	skipped map[string]string // holders that have failed it, and how
	detours int               // rounds spent waiting for a peer that then got nothing
}

// wantWeights answers a request for weights, or has it wait for them.
func (c *Core) wantWeights(p *party, f *wire.Weights) {
	w, d := c.cache.copies[f.Hash], c.cache.downloads[f.Hash]
	switch err := wire.CheckHash(f.Hash); {
	case err != nil:
		c.refuse(p, f.ID, err)
	case p.leaving:
		c.refuse(p, f.ID, wire.Errorf(wire.Closed, "%s is closing", p.name))
	case w != nil:
		w.asked = c.now
		c.giveWeights(p, f.ID, f.Hash, w.grip, w.header)
	case p.isPeer && c.stockFor(p, f.Hash) == wire.StockNone:
		c.denyWeights(p, f.ID, f.Hash, wire.Errorf(wire.NotFound, "it no longer has them"))
	default:
		r := c.newRequest(p, f.ID)
		if r == nil {
			return
		} else if d == nil {
			d = c.beginDownload(f.Hash)
		}
		r.download, r.runner = d, clip(f.Runner)
		d.waiters.Push(&r.node, r)
	}
}

func (c *Core) giveWeights(to *party, id uint64, hash string, from grip, header string) {
	claim := claimOf(from.pass) + int64(len(header))
	err := c.admitClaim(to, claim)
	if err != nil {
		c.denyWeights(to, id, hash, wire.AsError(err))
		return
	}
	d, described := c.deliver(to, c.hold(to.holder, from))
	c.setClaim(to, &d.claim, claim)
	if d.request = id; to.isPeer {
		c.tell(to, &wire.GrantWeights{ID: id, Hash: hash, Pass: described, Header: header})
	} else {
		c.countDelivery(from.pass)
		c.tell(to, &wire.Deliver{ID: id, Passes: []wire.Delivery{described}, Header: header})
	}
	c.scratch.resetFrame()
}

func (c *Core) denyWeights(to *party, id uint64, hash string, why wire.Error) {
	if to.isPeer {
		c.tell(to, &wire.GrantWeights{ID: id, Hash: hash, Error: why})
	} else {
		c.refuse(to, id, why)
	}
}

func (c *Core) beginDownload(hash string) *download {
	d := &download{hash: hash, skipped: make(map[string]string)}
	c.cache.downloads[hash] = d
	c.config.Events.RequestWeights(&d.operation, c.now, events.Say("", "hash", hash))
	c.beginRound(d)
	d.timer = c.after(cacheTick, func() { c.tickDownload(d) })
	return d
}

func (c *Core) downloading(d *download) bool { return c.cache.downloads[d.hash] == d }

// tickDownload reports progress, and ends the waits that have lasted too long.
func (c *Core) tickDownload(d *download) {
	if !c.downloading(d) {
		return
	}
	d.timer.Reset(cacheTick)
	done, total := d.progress()
	if total > 0 {
		detail := events.Say("", "hash", d.hash, "holder", d.source.worker)
		detail.Progress = wire.EventProgress{Done: uint64(done), Total: uint64(total)}
		c.config.Events.Submit(&d.operation, wire.KindWeightsProgress, c.now, detail)
	}
	for r := range d.waiters.All() {
		if r.party.isPeer {
			c.tell(r.party, &wire.WeightsProgress{ID: r.id, Hash: d.hash, Done: done, Total: total})
		}
	}
	if d.source == nil {
		c.chooseHolder(d)
	} else if d.haul == nil && c.now.Sub(d.heard) > answerPatience {
		c.skipHolder(d, wire.Errorf(wire.Lost, "it has not answered for %v", answerPatience), false)
	}
}

// endDownload forgets a download. The caller answers those who wait.
func (c *Core) endDownload(d *download, kind wire.EventKind, detail *events.Detail) {
	delete(c.cache.downloads, d.hash)
	stop(d.timer)
	c.endRound(d)
	c.dropRemains(d)
	c.refundCache(d)
	c.config.Events.Submit(&d.operation, kind, c.now, detail)
}

func (c *Core) completeDownload(d *download, g grip, header string) {
	how := "put here"
	if w := c.cache.copies[d.hash]; w == nil {
		how = fmt.Sprintf("borrowed from worker %q", g.pass.source.worker)
	} else if w.key == nil {
		how = fmt.Sprintf("pulled from worker %q", w.from)
	}
	c.endDownload(d, wire.KindWeightsCompleted, events.Say(units.Size(fileSize(header, g.pass.layout))+" "+how, "hash", d.hash))
	for r := range d.waiters.All() {
		c.endRequest(r)
		c.giveWeights(r.party, r.id, d.hash, g, header)
	}
}

func (c *Core) failDownload(d *download, why wire.Error) {
	c.endDownload(d, wire.KindWeightsFailed, events.Because(why, "hash", d.hash))
	for r := range d.waiters.All() {
		c.endRequest(r)
		c.denyWeights(r.party, r.id, d.hash, why)
	}
}

func (c *Core) abandonIfUnwanted(d *download) {
	if d.waiters.Len() == 0 && c.downloading(d) {
		c.endDownload(d, wire.KindWeightsCancelled, events.Say("nobody waits for them any more", "hash", d.hash))
	}
}

// explainDownload says what a download is waiting for.
func (c *Core) explainDownload(d *download) wire.Error {
	var state string
	switch done, total := d.progress(); {
	case d.source == nil:
		state = strings.Join(append([]string{"no holder has been found"}, d.troubles()...), "; ")
	case total == 0:
		state = fmt.Sprintf("worker %q has been asked for them", d.source.worker)
	case d.haul != nil && d.haul.crowded:
		state = c.noRoom(&d.haul.space).Message
	default:
		state = fmt.Sprintf("%s of %s have come, through worker %q", units.Size(done), units.Size(total), d.source.worker)
	}
	return wire.Errorf(wire.Cancelled, "still waiting for weights %s: %s", brief(d.hash), state)
}

// troubles names the workers that have failed a download, or have yet to answer.
func (d *download) troubles() (troubles []string) {
	for worker, how := range d.skipped {
		troubles = append(troubles, fmt.Sprintf("worker %q: %s", worker, how))
	}
	for worker, how := range d.unreached {
		troubles = append(troubles, fmt.Sprintf("worker %q: %s", worker, how))
	}
	for p := range d.pending {
		troubles = append(troubles, fmt.Sprintf("worker %q has not answered", p.worker))
	}
	slices.Sort(troubles)
	return troubles[:min(len(troubles), maxFaults)]
}

// Downloads describes the weights that are on their way.
func (c *Core) Downloads() []wire.DownloadStatus {
	c.lock()
	defer c.unlock()
	return c.downloadStatus()
}

func (c *Core) downloadStatus() []wire.DownloadStatus {
	all := []wire.DownloadStatus{}
	for _, hash := range slices.Sorted(maps.Keys(c.cache.downloads)) {
		d := c.cache.downloads[hash]
		status := wire.DownloadStatus{Hash: hash, State: cmp.Or(d.state, "seeking"), Runners: []string{}}
		if status.DoneBytes, status.TotalBytes = d.progress(); d.source != nil {
			status.From = d.source.worker
		}
		for r := range d.waiters.All() {
			if r.runner != "" {
				status.Runners = append(status.Runners, r.runner)
			}
		}
		all = append(all, status)
	}
	return all
}
