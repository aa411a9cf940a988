package core

// Idle reports whether nobody would lose anything if the worker stopped: it has no
// client or forked child of one, no unfinished pass or job, and no key.
func (c *Core) Idle() (idle bool) {
	c.Do(func() { idle = c.idle() })
	return idle
}

// DrainIfIdle is Idle and Drain in one step, so that no pass of a peer can enter between them.
func (c *Core) DrainIfIdle() (idle bool) {
	c.Do(func() {
		idle = c.idle()
		if idle {
			c.refuseNewPasses(errDraining(c.Name))
		}
	})
	return idle
}

func (c *Core) idle() bool {
	for s := range c.sessions {
		if !s.embedded {
			return false
		}
	}
	for _, f := range c.features {
		if f.Unfinished() > 0 {
			return false
		}
	}
	return c.limits.unfinished == 0 && c.limits.peerPasses == 0 && len(c.Keys.byName) == 0
}
