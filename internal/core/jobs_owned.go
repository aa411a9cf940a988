package core

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// ownedJob is a job that a client of this worker has submitted. Its pass is held
// until the job ends, so that it can be tried again, and is done then.
type ownedJob struct {
	noted
	*router.Job
	route    *route
	input    grip
	shipment *delivery // of the latest attempt, on a peer
	deadline *time.Timer

	session  *Session // nil once it wants no more news
	id       uint64
	detached bool
	lines    []wire.LogLine // that it has yet to be told
	result   grip           // while the job is being ended
}

// handleJob handles a client's frames about jobs, and reports whether f was one.
func (c *Core) handleJob(s *Session, f wire.Frame) bool {
	switch f := f.(type) {
	case *wire.JobQuery:
		c.query(&s.party, f)
	case *wire.Enlist:
		limit, err := c.enlist(s, f)
		c.tell(&s.party, &wire.Reply{ID: f.ID, Count: limit, Error: wire.AsError(err)})
	case *wire.JobReport:
		if a := c.assigned(s, f.Attempt); a != nil {
			c.hear(a, f)
		}
	default:
		return false
	}
	return true
}

// maxDemands bounds the different demands of unfinished jobs, since each change of capacity looks at all of them.
const maxDemands = 1024

func (c *Core) jobRoute(s *Session, f *wire.Job) (laneKey, error) {
	to := laneKey{Address: wire.Address{Worker: c.config.Name, Name: "(jobs for " + f.Demand.Channel + f.Demand.Graph + ")"}, graph: true, demand: router.Key(&f.Demand)}
	if c.gates[to] == nil && len(c.jobs.gates) >= maxDemands {
		return to, wire.Errorf(wire.TooLarge, "worker %q owns jobs with %d combinations of channel and labels, which is the limit", c.config.Name, maxDemands)
	}
	return to, cmp.Or(c.jobs.router.Admit(f), c.admitClaim(&s.party, claimWeight)) // for the results that it keeps
}

func (c *Core) submitJob(r *route, f *wire.Job) {
	s := r.leg.send.session
	if err := c.router().Admit(f); err != nil {
		c.settle(r, wire.AsError(err))
		return
	} else if s.jobs[f.ID] != nil || s.leaving && f.Keep == 0 {
		c.settle(r, wire.Errorf(wire.Closed, "%s is closing, or uses id %d already", s.name, f.ID))
		return
	}
	o := &ownedJob{route: r, input: c.holdFor(r, c.jobs.holder), id: f.ID, detached: f.Keep > 0}
	if !s.leaving {
		o.session, s.jobs[f.ID] = s, o
	}
	o.Job = c.router().Submit(f, o)
	if ttl := wire.Duration(r.pass.ttl); ttl > 0 {
		o.deadline = c.after(ttl, func() { c.router().Expire(o.Job, ttl) })
	}
	c.accept(r)
}

// disown ends a client's interest in its job, and the job too unless it is detached.
func (c *Core) disown(o *ownedJob) {
	delete(o.session.jobs, o.id)
	if o.session = nil; !o.detached {
		c.router().Cancel(o.Job, wire.Gracefully)
	}
}

func (c *Core) query(p *party, f *wire.JobQuery) {
	name, here := c.locate(p, f, &f.ID, f.Job)
	if !here {
		return
	}
	var answer wire.JobAnswer
	if r := c.router(); name == "*" && f.Cancel == 0 && !f.Logs {
		answer.Jobs = r.Latest()
	} else if j, err := r.Find(f.Job); err != nil {
		c.refuse(p, f.ID, err)
		return
	} else {
		if f.Cancel != 0 {
			r.Cancel(j, f.Cancel)
		}
		if answer.Jobs = append(answer.Jobs, r.Status(j)); f.Logs {
			answer.Logs = j.Logs(f.After)
		}
	}
	body, err := json.Marshal(answer)
	if len(body) > wire.MaxDescription {
		body, err = nil, wire.Errorf(wire.TooLarge, "the jobs of worker %q are too large to list", c.config.Name)
	}
	c.tell(p, &wire.Reply{ID: f.ID, Body: body, Error: wire.AsError(err)})
}

func (c *Core) tellNews() {
	for o, ok := c.jobs.news.next(); ok; o, ok = c.jobs.news.next() {
		c.tellOwner(o)
	}
}

func (c *Core) tellOwner(o *ownedJob) {
	if o.session != nil {
		news, to := &wire.JobNews{ID: o.id, Last: o.Over()}, &o.session.party
		news.Body, _ = json.Marshal(wire.JobAnswer{Jobs: []wire.JobStatus{c.jobs.router.Status(o.Job)}, Logs: o.lines})
		if o.result.pass != nil {
			d, described := c.deliver(to, c.hold(to.holder, o.result))
			c.setClaim(to, &d.claim, claimOf(d.pass))
			news.Parcels = []wire.Parcel{{Delivery: described}}
			c.countDelivery(o.result.pass)
		}
		c.tell(to, news)
		c.scratch.resetFrame()
	}
	o.lines = nil
}

// takeResult completes a job, if the result is that of its current attempt. The
// client gets it in the same step, so it is not lost with the worker that made it.
func (c *Core) takeResult(from string, attempt wire.Attempt, result grip) wire.Error {
	j := c.router().Current(from, attempt)
	if j == nil {
		return errSuperseded(attempt)
	}
	j.Owner.(*ownedJob).result = result
	c.router().Report(from, &wire.JobReport{Attempt: attempt, Phase: wire.Completed})
	return wire.Error{}
}

func errSuperseded(a wire.Attempt) wire.Error {
	return wire.Errorf(wire.Cancelled, "attempt %d of job %.100s has been given up", a.Number, a.Job)
}

// inputShipped learns whether a peer could take an input that it had accepted.
func (c *Core) inputShipped(p *Peer, f *wire.Shipped) {
	o := c.jobs.shipments[f.Shipment]
	if o == nil || o.shipment.party != &p.party {
		return
	}
	delete(c.jobs.shipments, f.Shipment)
	if o.shipment = nil; f.Error.Code != "" {
		c.post(p.worker, &wire.Halt{Attempt: o.Current(), Urge: wire.AtOnce})
		c.router().Report(p.worker, &wire.JobReport{Attempt: o.Current(), Phase: wire.Refused, Error: f.Error})
	}
}

// jobHost is the router's job.Host.
type jobHost struct{ *Core }

func (c jobHost) Post(worker string, f wire.Frame) {
	if worker != c.config.Name && !c.peer(worker).up {
		p := c.peer(worker)
		c.jobs.unsent[p] = append(c.jobs.unsent[p], f)
	}
	c.post(worker, f)
}

func (c jobHost) Ship(j *router.Job) {
	o := j.Owner.(*ownedJob)
	if j.Worker == c.config.Name {
		_ = c.takeInput(j.Worker, j.Current(), o.input) // if the attempt has ended, its report is on the way
		return
	}
	to := &c.peers[j.Worker].party
	d, described := c.deliver(to, c.hold(to.holder, o.input))
	o.shipment, c.jobs.shipments[d.id] = d, o
	c.tell(to, &wire.Ship{Channel: j.Channel + j.Graph, Pass: described, Job: j.Current()})
	c.scratch.resetFrame()
}

func (c jobHost) Look() {
	if c.closed {
		return
	}
	c.reservers.Go(func() {
		others := c.config.Neighbours()
		c.lock()
		defer c.unlock()
		if !c.closed {
			c.router().Survey(others)
		}
	})
}

func (c jobHost) Changed(j *router.Job, lines []wire.LogLine) {
	o := j.Owner.(*ownedJob)
	if o.lines = append(o.lines, lines...); o.shipment != nil && (j.Over() || j.State == wire.JobPending) {
		c.tell(o.shipment.party, &wire.Revoke{Shipment: o.shipment.id})
		delete(c.jobs.shipments, o.shipment.id)
		o.shipment = nil
	}
	select {
	case c.jobs.recorder <- struct{}{}:
	default:
	}
	if !j.Over() {
		c.jobs.news.add(o)
		return
	}
	if c.tellOwner(o); o.session != nil {
		delete(o.session.jobs, o.id)
	}
	stop(o.deadline)
	c.release(o.input, nil)
	c.settle(o.route, wire.AsError(j.Err()))
	o.session, o.route, o.input, o.result = nil, nil, grip{}, grip{}
}

// RecordJobs has the states of this worker's jobs kept until they are acknowledged,
// and returns a channel that says when there may be a new one.
func (c *Core) RecordJobs() <-chan struct{} {
	c.lock()
	defer c.unlock()
	c.jobs.router.Record()
	c.jobs.recorder = make(chan struct{}, 1)
	return c.jobs.recorder
}

// UnrecordedJobs acknowledges some states, and returns up to most of those that are left.
func (c *Core) UnrecordedJobs(acknowledged []wire.JobStatus, most int) []wire.JobStatus {
	c.lock()
	defer c.unlock()
	c.jobs.router.Recorded(acknowledged)
	return c.jobs.router.Unrecorded(most)
}
