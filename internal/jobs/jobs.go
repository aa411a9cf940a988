// Package jobs gives a pass to whichever runner has the labels and the room for it, and tries again if that fails.
//
// A worker is the owner of the jobs that its clients submit, and its router chooses where they go. It also runs
// attempts for any owner. It treats itself as it does a peer: its offers and reports to itself are frames too.
package jobs

import (
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// tick is how long log lines and progress gather, and how stale a bystander's advert may be.
const tick = 50 * time.Millisecond

// Config configures the feature.
type Config struct {
	Profile label.Profile
	Limit   int // of the jobs that the worker runs at once

	// Host is as in wire.Advert.
	Host string

	// Wake says that a group may need another runner. It must not block.
	Wake func()
	// Neighbours lists the other workers that may be running. It is called without the lock.
	Neighbours func() []string
	// Lost, if set, lists the workers that the pool has lost, and reports whether the
	// pool's members are known at all. It is called without the lock.
	Lost func() (workers []string, known bool)
	// Graphs lists the graphs that a job may name.
	Graphs func() []string
	// Weights lists those that the worker has, in the order of their hashes.
	Weights func() []wire.HeldWeights
	// PinWeights gets weights and keeps them. It calls notify without an error once they are all here,
	// and with one, never before it has returned, if it cannot get or keep them.
	PinWeights func(hashes []string, notify func(wire.Error)) Pin
}

// Feature is the part of a worker that is about jobs. Its methods that are not
// core.Feature's take the lock.
type Feature struct {
	core.Base
	config       Config
	c            *core.Core
	due, ticking bool
	loopback     []wire.Frame                // from this worker to itself
	unsent       map[*core.Peer][]wire.Frame // until the link is up

	// As the owner.
	router     *router.Router
	owned      core.PerClient[*ownedJob]
	holder     bookkeeping.Holder
	shipments  map[uint64]*ownedJob // of inputs that a peer has yet to accept
	news       core.Worklist[*ownedJob]
	recorder   chan struct{}        // only a pool reads it
	runQueries map[uint64]*runQuery // that wait for other workers

	// As the one that runs attempts.
	groups      []*group
	graphGroup  *group
	runners     core.PerClient[*runner]
	enlistments uint64
	assignable  core.Worklist[*group]
	assignments map[wire.Attempt]*assignment
	preparing   map[*assignment]bool
	filters     map[string]*redact.Filter // by supervised runner
	unreported  core.Worklist[*assignment]
	unclaimed   map[string]int // by channel, the assignments that wait for a plain consumer; the limit leaves them out
	watchers    map[string]*watcher
	listening   []string
	changed     bool // the advert has
}

// watcher is a worker that wants adverts.
type watcher struct {
	round  uint64
	stale  bool
	urgent bool // the change was about a job of its own, or it has asked
}

// New makes the feature.
func New(c *core.Core, config Config) *Feature {
	f := &Feature{
		c: c, config: config, changed: true,
		unsent:      make(map[*core.Peer][]wire.Frame),
		owned:       make(core.PerClient[*ownedJob]),
		runners:     make(core.PerClient[*runner]),
		shipments:   make(map[uint64]*ownedJob),
		assignments: make(map[wire.Attempt]*assignment),
		preparing:   make(map[*assignment]bool),
		filters:     make(map[string]*redact.Filter),
		runQueries:  make(map[uint64]*runQuery),
		recorder:    make(chan struct{}, 1),
		unclaimed:   make(map[string]int),
		watchers:    map[string]*watcher{c.Name: {}},
	}
	f.router = router.New(c.Name, c.Generation, routerHost{f})
	c.Do(func() {
		f.holder = c.Holds.Store.NewHolder("jobs that have not ended")
		f.graphGroup = f.newGroup(Group{Name: wire.GraphJobs, Channel: wire.GraphJobs})
	})
	return f
}

// routing returns the router, and sees to it that it advances in the next step.
func (f *Feature) routing() *router.Router {
	f.router.SetTime(f.c.Now)
	f.due = true
	return f.router
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	if query, ok := frame.(*wire.JobQuery); ok {
		f.query(from, query)
		return true, nil
	}
	if from.Session != nil {
		return f.handleClient(from.Session, frame), nil
	}
	switch frame := frame.(type) {
	case *wire.Shipped:
		f.inputShipped(from.Peer, frame)
	case *wire.Reply:
		if q := f.runQueries[frame.ID]; q != nil {
			q.answered(from.Peer, frame.Body, frame.Error)
			return true, nil
		}
	}
	return f.handleWorker(from.Peer.Worker, frame), nil
}

func (f *Feature) handleClient(s *core.Session, frame wire.Frame) bool {
	switch frame := frame.(type) {
	case *wire.Enlist:
		limit, err := f.enlist(s, frame)
		s.Tell(&wire.Reply{ID: frame.ID, Count: limit, Error: wire.AsError(err)})
		return true
	case *wire.JobReport:
		if a := f.assignedTo(s, frame.Attempt); a != nil {
			a.handleReport(frame)
		}
		return true
	case *wire.Cancel:
		if o := f.owned[s][frame.ID]; o != nil && !frame.UnlessAccepted {
			o.disown()
		} else if r := f.runners[s][frame.ID]; r != nil {
			if frame.Undo { // it has reported on every job that it began, so the others lose no attempt
				r.returnJobs()
			}
			r.dismiss(wire.Errorf(wire.Cancelled, "has stopped serving"))
		}
	}
	return false
}

func (f *Feature) handleWorker(from string, frame wire.Frame) bool {
	switch frame := frame.(type) {
	case *wire.Survey:
		f.watchers[from] = &watcher{round: frame.Round}
		f.listening = f.c.Channels.WithConsumers(wire.MaxAdvertised)
		f.capacityChanged(from)
	case *wire.Advert:
		f.routing().Advert(from, frame)
	case *wire.JobOffer:
		f.handleOffer(from, frame)
	case *wire.JobSecrets:
		f.takeSecrets(from, frame)
	case *wire.JobAck:
		f.routing().Ack(from, f.checkTaker(from, frame))
	case *wire.JobReport:
		f.routing().Report(from, frame)
	case *wire.Halt:
		if a := f.assignments[frame.Attempt]; a != nil && a.owner == from {
			a.halt(frame.Urge, frame.Reason)
		}
	default:
		return false
	}
	return true
}

// post sends a frame to a worker, unless the link that it needs has ended.
func (f *Feature) post(worker string, frame wire.Frame) {
	if worker == f.c.Name {
		f.loopback = append(f.loopback, frame)
		f.due = true
	} else if p := f.c.Peers.Find(worker); p.Up() {
		p.Tell(frame)
	}
}

func (f *Feature) Route(pass core.Outgoing) (core.Target, error) {
	switch frame := pass.Enclosed.(type) {
	case *wire.Job:
		return f.routeJob(pass.From, frame)
	case *wire.JobResult:
		return f.routeResult(pass, frame.Attempt)
	}
	return core.Target{}, nil
}

// Arrived takes the input or the result of a job.
func (f *Feature) Arrived(from *core.Peer, ship *wire.Ship, tensors core.Hold) bool {
	if ship.Job.Job == "" {
		return false
	}
	take := f.takeInput
	if ship.Result {
		take = f.takeResult
	}
	from.Tell(&wire.Shipped{Shipment: ship.Pass.ID, Step: wire.Done, Error: take(from.Worker, ship.Job, tensors)})
	return true
}

// Step runs once for all the frames of a burst.
func (f *Feature) Step() bool {
	if !f.due {
		return false
	}
	f.due = false
	for i := 0; i < len(f.loopback); i++ {
		f.handleWorker(f.c.Name, f.loopback[i])
	}
	clear(f.loopback)
	f.loopback = f.loopback[:0]
	f.assign()
	f.router.SetTime(f.c.Now)
	if f.changed && len(f.loopback) == 0 {
		f.changed = false
		f.advertise(false)
	}
	f.router.Advance()
	f.assign()
	for !f.due && f.news.Any() {
		f.news.Pop().tellClient()
	}
	if !f.ticking && (f.router.Busy() || len(f.assignments) > 0 || len(f.watchers) > 1) {
		f.ticking = true
		f.c.After(tick, f.tick)
	}
	return true
}

// assign gives the waiting inputs to plain consumers and to runners.
func (f *Feature) assign() {
	f.c.MovePasses()
	for f.assignable.Any() {
		f.assignable.Pop().assign()
	}
}

func (f *Feature) tick() {
	f.ticking = false
	for f.unreported.Any() {
		f.unreported.Pop().report(0, wire.Error{})
	}
	for a := range f.preparing {
		a.reportPreparation()
	}
	f.advertise(true)
	if f.router.Busy() {
		f.routing().Tick()
	}
}

// capacityChanged has a new advert sent: at once to the given worker, and soon to the others.
func (f *Feature) capacityChanged(worker string) {
	f.changed, f.due = true, true
	if w := f.watchers[worker]; w != nil {
		w.urgent = true
	}
}

func (f *Feature) advertise(atTick bool) {
	self := f.c.Name
	var advert *wire.Advert
	for name, w := range f.watchers {
		w.stale = w.stale || !atTick
		if name == self || !w.stale || !atTick && !w.urgent {
			continue
		}
		if advert == nil {
			advert = f.advert(name)
		}
		advert.Round = w.round
		w.stale, w.urgent = false, false
		f.post(name, advert)
	}
	if !atTick {
		own := f.advert(self)
		own.Round = f.watchers[self].round
		f.router.Advert(self, own)
	}
}

// advert describes this worker to another, or to itself: a drain still runs the jobs that it owns.
func (f *Feature) advert(to string) *wire.Advert {
	profile, draining := f.config.Profile, f.c.Refusal.Code != ""
	a := &wire.Advert{
		Labels: profile.Labels, Mandatory: profile.Mandatory, Graphs: f.config.Graphs(), Host: f.config.Host,
		Draining: draining && to != f.c.Name, Finishing: draining && to == f.c.Name,
	}
	held := f.config.Weights()
	a.Weights = held[:min(len(held), wire.MaxAdvertised)]
	a.Free = f.config.Limit - len(f.assignments)
	for _, count := range f.unclaimed {
		a.Free += count
	}
	a.Free = max(a.Free, 0)
	for _, channel := range f.listening {
		a.Listening = append(a.Listening, wire.RunnerGroup{Channel: channel, Free: max(a.Free-f.unclaimed[channel], 0)})
	}
	for _, g := range f.groups {
		a.Groups = append(a.Groups, g.advert())
	}
	return a
}

func (f *Feature) ClientLeft(s *core.Session) {
	for _, r := range f.runners[s] {
		r.dismiss(wire.Errorf(wire.Cancelled, "went away"))
	}
	for _, o := range f.owned[s] {
		o.disown()
	}
	delete(f.runners, s)
	delete(f.owned, s)
}

func (f *Feature) PeerUp(p *core.Peer) {
	for _, frame := range f.unsent[p] {
		p.Tell(frame)
	}
	delete(f.unsent, p)
}

// PeerDown stops a lost peer's jobs here, and finds other places for those that it ran.
func (f *Feature) PeerDown(p *core.Peer, why wire.Error) {
	delete(f.unsent, p)
	delete(f.watchers, p.Worker)
	for _, a := range f.assignments {
		if a.owner == p.Worker {
			a.halt(wire.AtOnce, "")
		}
	}
	for _, q := range f.runQueries {
		q.answered(p, nil, why)
	}
	f.routing().Lost(p.Worker, why)
}

func (f *Feature) Drain() { f.capacityChanged("") }

func (f *Feature) Fail(why wire.Error) {
	f.routing().AbortAll(why)
	for _, a := range f.assignments {
		if a.group != nil || f.preparing[a] {
			a.end(wire.Interrupted, why)
		}
	}
}

func (f *Feature) Unfinished() (count int) {
	for _, a := range f.assignments {
		if a.owner != f.c.Name {
			count++
		}
	}
	return count
}

func (f *Feature) Describe(status *wire.Status) {
	status.Jobs = f.router.Totals()
	status.Jobs.Active, status.Jobs.Limit = len(f.assignments), f.config.Limit
}

// SetLimits changes the worker's labels, and how many jobs it runs at once.
func (f *Feature) SetLimits(profile label.Profile, limit int) {
	f.c.Do(func() {
		f.config.Profile, f.config.Limit = profile, limit
		for _, g := range f.groups {
			g.allLabels = profile.With(g.Profile)
		}
		f.capacityChanged("")
	})
}
