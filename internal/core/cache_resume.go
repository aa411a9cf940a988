package core

// maxBreaks is how often a download asks again of a holder that broke off in the middle.
const maxBreaks = 8

// resumption is what a download keeps from one haul to the next.
type resumption struct {
	latest  *haul // which must end before the next begins
	remains *haul // one that broke; its space, with the bytes that came, is the download's
	charged int64 // to the budget
	breaks  int
}

// inheritRemains gives a haul the bytes of the one that broke, if they are of the same file.
func (c *Core) inheritRemains(d *download, h *haul) {
	old := d.remains
	if old == nil || old.header != h.header {
		c.dropRemains(d)
		return
	}
	d.remains = nil
	h.space, h.progress, h.placed = old.space, old.progress, true
	h.inherited = h.progress.Filled()
}

func (c *Core) dropRemains(d *download) {
	if d.remains != nil {
		c.arena.Free(d.remains.space.extents)
		d.remains = nil
	}
}

func (c *Core) refundCache(d *download) {
	c.cache.used -= d.charged
	d.charged = 0
}

// sourceBroke goes on after the source of the current round was lost. One that was giving bytes is asked again.
func (c *Core) sourceBroke(d *download, why error) {
	h := d.haul
	if h == nil || h.progress.Filled() == h.inherited || d.breaks >= maxBreaks {
		c.skipHolder(d, why, false)
		return
	}
	c.config.Log.Warn("a pull of weights broke off", "hash", d.hash, "holder", d.source.worker, "cause", why)
	d.breaks++
	c.beginRound(d)
}

// redial begins another round, and reports so, if the current one put its question to the very link that had broken.
func (c *Core) redial(d *download, p *Peer) bool {
	if d.source != nil || d.latest == nil || d.latest.source != p || d.skipped[p.worker] != "" {
		return false
	}
	c.beginRound(d)
	return true
}

// refuseCorrupt deals with bytes that are not the file. If several pulls gave
// them, nobody can be blamed until one has given them all.
func (c *Core) refuseCorrupt(d *download, h *haul, why error) {
	if h.inherited == 0 {
		c.skipHolder(d, why, true)
		return
	}
	c.beginRound(d)
}
