package core

import (
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// jobTick is how long log lines and progress gather, and how stale a bystander's advert may be.
const jobTick = 50 * time.Millisecond

// jobs is the part of a Core that is about jobs. A worker treats itself as it
// does a peer: its offers, reports and adverts to itself go through mail.
type jobs struct {
	due, ticking bool
	mail         []wire.Frame
	unsent       map[*Peer][]wire.Frame // until the link is up

	// As their owner.
	router    *router.Router
	holder    bookkeeping.Holder
	shipments map[uint64]*ownedJob // of inputs that a peer has yet to accept
	gates     map[*gate]struct{}
	news      todo[*ownedJob]
	recorder  chan struct{} // nil without a pool

	// As the one that runs them.
	profile     label.Profile
	limit       int
	crews       []*crew
	graphCrew   *crew
	assignments map[wire.Attempt]*assignment
	chatty      todo[*assignment]
	watchers    map[string]*watcher
	listening   []string
	unclaimed   map[string]int // by channel, the assignments that wait for a plain consumer; the limit leaves them out
	changed     bool           // the advert has
}

// watcher is a worker that wants adverts.
type watcher struct {
	round  uint64
	stale  bool
	urgent bool // the change was about a job of its own, or it has asked
}

func (c *Core) openJobs() {
	c.jobs = jobs{
		router: router.New(c.config.Name, c.config.Generation, jobHost{c}), holder: c.store.NewHolder("jobs that have not ended"),
		unsent: make(map[*Peer][]wire.Frame), shipments: make(map[uint64]*ownedJob), gates: make(map[*gate]struct{}),
		assignments: make(map[wire.Attempt]*assignment), watchers: map[string]*watcher{c.config.Name: {}},
		profile: c.config.Profile, limit: c.config.MaxJobs, changed: true, unclaimed: make(map[string]int),
	}
	c.jobs.graphCrew = c.newCrew(Crew{Name: wire.GraphJobs, Channel: wire.GraphJobs})
}

// router returns the router, and sees to it that it advances before the lock is let go.
func (c *Core) router() *router.Router {
	c.jobs.router.SetTime(c.now)
	c.jobs.due = true
	return c.jobs.router
}

// post sends a frame about a job, unless the link that it needs has ended.
func (c *Core) post(worker string, f wire.Frame) {
	if p := c.peers[worker]; worker == c.config.Name {
		c.jobs.mail, c.jobs.due = append(c.jobs.mail, f), true
	} else if p != nil && p.up {
		c.tell(&p.party, f)
	}
}

// handleJobMail reports whether f is a frame that workers send each other about jobs.
func (c *Core) handleJobMail(from string, f wire.Frame) bool {
	switch f := f.(type) {
	case *wire.Survey:
		c.jobs.watchers[from] = &watcher{round: f.Round}
		c.jobs.listening = c.listening()
		c.capacityChanged(from)
	case *wire.Advert:
		c.router().Advert(from, f)
	case *wire.JobOffer:
		c.post(from, c.judge(from, f))
		c.capacityChanged(from)
	case *wire.JobAck:
		c.router().Ack(from, f)
	case *wire.JobReport:
		c.router().Report(from, f)
	case *wire.Halt:
		if a := c.jobs.assignments[f.Attempt]; a != nil && a.owner == from {
			c.halt(a, f.Urge)
		}
	default:
		return false
	}
	return true
}

// tendJobs runs once for all the frames of a burst.
func (c *Core) tendJobs() {
	for j := &c.jobs; j.due; {
		j.due = false
		for i := 0; i < len(j.mail); i++ {
			c.handleJobMail(c.config.Name, j.mail[i])
		}
		clear(j.mail)
		j.mail = j.mail[:0]
		c.catchUp()
		j.router.SetTime(c.now)
		if j.changed && len(j.mail) == 0 {
			j.changed = false
			c.advertise(false)
		}
		j.router.Advance()
		c.catchUp()
		if !j.due {
			c.tellNews()
		}
		if !j.ticking && (j.router.Busy() || len(j.assignments) > 0 || len(j.watchers) > 1) {
			j.ticking = true
			c.after(jobTick, c.tickJobs)
		}
	}
}

func (c *Core) tickJobs() {
	c.jobs.ticking = false
	for a, ok := c.jobs.chatty.next(); ok; a, ok = c.jobs.chatty.next() {
		c.relay(a, 0, wire.Error{})
	}
	if c.advertise(true); c.jobs.router.Busy() {
		c.router().Tick()
	}
}

// capacityChanged has a new advert sent: at once to the given worker, and soon to the others.
func (c *Core) capacityChanged(worker string) {
	c.jobs.changed, c.jobs.due = true, true
	if w := c.jobs.watchers[worker]; w != nil {
		w.urgent = true
	}
}

func (c *Core) advertise(tick bool) {
	var advert *wire.Advert
	for name, w := range c.jobs.watchers {
		if w.stale = w.stale || !tick; name == c.config.Name || !w.stale || !tick && !w.urgent {
			continue
		} else if advert == nil {
			advert = c.advert(name)
		}
		advert.Round, w.stale, w.urgent = w.round, false, false
		c.post(name, advert)
	}
	if !tick {
		own := c.advert(c.config.Name)
		own.Round = c.jobs.watchers[c.config.Name].round
		c.jobs.router.Advert(c.config.Name, own)
	}
}

// advert describes this worker to another, or to itself: a drain still runs the jobs that it owns.
func (c *Core) advert(to string) *wire.Advert {
	j := &c.jobs
	a := &wire.Advert{Labels: j.profile.Labels, Mandatory: j.profile.Mandatory, Free: j.limit - len(j.assignments), Graphs: c.readyGraphs()}
	if c.refusal.Code != "" {
		a.Draining, a.Finishing, a.Graphs = to != c.config.Name, to == c.config.Name, slices.Collect(maps.Keys(c.lineages))
	}
	for _, count := range j.unclaimed {
		a.Free += count
	}
	a.Free = max(a.Free, 0)
	for _, channel := range j.listening {
		a.Listening = append(a.Listening, wire.RunnerGroup{Channel: channel, Free: max(a.Free-j.unclaimed[channel], 0)})
	}
	for _, crew := range j.crews {
		a.Groups = append(a.Groups, crew.advert())
	}
	return a
}

// shareJobGates gives each demand that has jobs an equal part of a quarter of the arena, so that
// one's backlog does not keep the others out, and results still find room.
func (c *Core) shareJobGates() {
	for g := range c.jobs.gates {
		g.Limit, g.WeightLimit = c.limitOf(g.to), c.weightLimit()/4/int64(len(c.jobs.gates))
		c.agenda.gates.add(g)
	}
}

// listening lists the channels that have a consumer.
func (c *Core) listening() (channels []string) {
	for name, q := range c.queues {
		if (q.waiters.Len() > 0 || q.Out() > 0) && len(channels) < wire.MaxAdvertised {
			channels = append(channels, name)
		}
	}
	return channels
}

func (c *Core) linkJobs(p *Peer) {
	for _, f := range c.jobs.unsent[p] {
		c.tell(&p.party, f)
	}
	delete(c.jobs.unsent, p)
}

// unlinkJobs stops a lost peer's jobs here, and finds other places for those that it ran.
func (c *Core) unlinkJobs(p *Peer, why wire.Error) {
	delete(c.jobs.unsent, p)
	delete(c.jobs.watchers, p.worker)
	for _, a := range c.jobs.assignments {
		if a.owner == p.worker {
			c.halt(a, wire.AtOnce)
		}
	}
	c.router().Lost(p.worker, why)
}

// SetJobLimits changes the worker's labels, and how many jobs it runs at once.
func (c *Core) SetJobLimits(profile label.Profile, limit int) {
	c.lock()
	defer c.unlock()
	c.jobs.profile, c.jobs.limit = profile, limit
	for _, crew := range c.jobs.crews {
		crew.whole = profile.With(crew.Profile)
	}
	c.capacityChanged("")
}
