package core

import (
	"cmp"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	resultLane = "(results)"
	maxBatched = 256 << 10 // bytes of an attempt's log lines in one tick; more are dropped
)

// assignment is an attempt at a job that this worker has accepted. It keeps its
// place from then until it ends, and its input waits in a queue like any pass.
type assignment struct {
	noted
	*wire.JobOffer
	owner  string
	crew   *crew  // nil if it is for the channel's own consumers
	entry  *entry // once the input has come
	runner *jobRunner
	begun  bool
	halted time.Time // when its owner gave it up
	result string    // the key that it has published

	report  wire.JobReport // what has gathered for the owner
	batched int
	step    string
}

func (c *Core) judge(from string, f *wire.JobOffer) *wire.JobAck {
	if old := c.jobs.assignments[f.Attempt]; old != nil && old.owner == from && old.entry == nil {
		return &wire.JobAck{Attempt: f.Attempt, Plain: old.crew == nil}
	} else if err := cmp.Or(router.Check(&f.Demand), wire.CheckName("job", resultKey(f.Attempt))); err != nil {
		return &wire.JobAck{Attempt: f.Attempt, Error: wire.AsError(err)}
	} else if old != nil || !strings.HasPrefix(f.Attempt.Job, from+"/") {
		return &wire.JobAck{Attempt: f.Attempt, Error: wire.Errorf(wire.Invalid, "the attempt has begun, or the job is not the sender's")}
	}
	fit, ack := c.router().Judge(c.advert(from), f)
	if ack.Error.Code != "" {
		return ack
	}
	a := &assignment{JobOffer: f, owner: from}
	if f.Demand.Graph != "" {
		a.crew = c.jobs.graphCrew
	} else if fit.Group >= 0 {
		a.crew = c.warmest(fit.Group, &f.Demand)
	}
	if c.jobs.assignments[f.Attempt] = a; from != c.config.Name {
		c.guests++
	}
	if a.crew != nil {
		if a.crew.active++; a.crew.active > a.crew.hands() {
			c.config.Wake()
		}
	} else {
		c.jobs.unclaimed[f.Demand.Channel]++
	}
	return ack
}

func resultKey(a wire.Attempt) string { return "job/" + a.Job }

// takeInput queues the input of an attempt, unless that has ended meanwhile.
func (c *Core) takeInput(from string, attempt wire.Attempt, input grip) wire.Error {
	a := c.jobs.assignments[attempt]
	if a == nil || a.owner != from || a.entry != nil {
		return errSuperseded(attempt)
	}
	var q *queue
	if a.crew == nil {
		q = c.queue(a.Demand.Channel)
	} else {
		q = a.crew.queue
		c.agenda.queues.add(q)
	}
	a.entry = c.enqueue(q, c.hold(q.holder, input), 0)
	a.entry.job = a
	return wire.Error{}
}

// takeJobShipment is enqueueShipment for the input or the result of a job.
func (c *Core) takeJobShipment(p *Peer, f *wire.Ship, safety grip) {
	take := c.takeInput
	if f.Result {
		take = c.takeResult
	}
	failure := take(p.worker, f.Job, safety)
	c.release(safety, nil)
	c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: failure})
}

func (c *Core) began(a *assignment, runner string) {
	c.claim(a)
	a.report.Runner = runner
	c.relay(a, wire.Began, wire.Error{})
}

// requeued undoes began, for an input that its consumer has put back in its channel.
func (c *Core) requeued(a *assignment) {
	a.begun = false
	c.jobs.unclaimed[a.Demand.Channel]++
	c.relay(a, wire.Requeued, wire.Error{})
	c.capacityChanged(a.owner)
}

func (c *Core) claim(a *assignment) {
	if channel := a.Demand.Channel; a.crew == nil && !a.begun {
		if c.jobs.unclaimed[channel]--; c.jobs.unclaimed[channel] == 0 {
			delete(c.jobs.unclaimed, channel)
		}
		c.capacityChanged("")
	}
	a.begun = true
}

// assigned returns an attempt that a client is running.
func (c *Core) assigned(s *Session, attempt wire.Attempt) *assignment {
	if a := c.jobs.assignments[attempt]; a != nil && a.runner != nil && a.runner.session == s {
		return a
	}
	return nil
}

// hear takes a runner's report.
func (c *Core) hear(a *assignment, f *wire.JobReport) {
	if f.Step != (wire.JobProgress{}) {
		f.Step.Name = wire.Clip(f.Step.Name, wire.MaxName)
		a.report.Step, a.step = f.Step, f.Step.Name
	}
	if f.Progress != (wire.JobProgress{}) {
		a.report.Progress = wire.JobProgress{Name: "job", Done: f.Progress.Done, Total: f.Progress.Total}
	}
	for _, line := range f.Logs {
		line = wire.LogLine{Text: clip(line.Text), Micros: c.now.UnixMicro(), Step: a.step}
		if a.batched += router.LineSize(&line); a.batched > maxBatched {
			a.report.Dropped++
		} else {
			a.report.Logs = append(a.report.Logs, line)
		}
	}
	switch f.Phase {
	case wire.Completed:
		c.conclude(a, f.Phase, wire.Error{})
	case wire.Failed, wire.Interrupted:
		c.conclude(a, f.Phase, wire.Errorf(wire.Rejected, "%s failed it: %s", a.runner.name, clip(f.Error.Message)))
	default:
		c.jobs.chatty.add(a)
		c.jobs.due = true
	}
}

// relay sends the owner what has gathered.
func (c *Core) relay(a *assignment, phase wire.Phase, why wire.Error) {
	report := a.report
	a.report, a.batched = wire.JobReport{}, 0
	news := phase != 0 || len(report.Logs)+report.Dropped > 0 || report.Step != (wire.JobProgress{}) || report.Progress != (wire.JobProgress{})
	if report.Attempt, report.Phase, report.Error, report.Result = a.Attempt, phase, why, a.result; news && a.halted.IsZero() {
		c.post(a.owner, &report)
	}
}

// conclude ends an attempt, and frees its place.
func (c *Core) conclude(a *assignment, phase wire.Phase, why wire.Error) {
	if delete(c.jobs.assignments, a.Attempt); a.entry != nil {
		c.dequeue(a.entry)
	}
	if c.claim(a); a.owner != c.config.Name {
		c.guests--
	}
	if a.crew != nil {
		a.crew.active--
	}
	if r := a.runner; r != nil {
		delete(r.jobs, a)
		if r.idle = c.now; r.crew.retired && len(r.jobs) == 0 {
			c.discharge(r, wire.Errorf(wire.Closed, "its configuration has changed"))
		}
	}
	c.relay(a, phase, why)
	c.capacityChanged(a.owner)
}

// consumed ends an attempt whose pass has left its channel.
func (c *Core) consumed(a *assignment, failure wire.Error) {
	switch failure.Code {
	case "":
		c.conclude(a, wire.Completed, failure)
	case wire.Rejected, wire.Purged:
		c.conclude(a, wire.Failed, failure)
	default:
		c.conclude(a, wire.Interrupted, failure)
	}
}

// halt gives back an attempt that has not begun. One that has keeps its place until its runner lets go.
func (c *Core) halt(a *assignment, urge wire.Urge) {
	if urge == wire.AtOnce && a.halted.IsZero() {
		a.halted = c.now
	}
	switch {
	case a.entry == nil || a.entry.Waiting():
		c.conclude(a, wire.Returned, wire.Error{})
	case urge == wire.IfWaiting:
	case a.runner != nil:
		c.tell(&a.runner.session.party, &wire.Halt{ID: a.runner.id, Attempt: a.Attempt, Urge: urge})
	default:
		c.withdraw(a.entry, errSuperseded(a.Attempt))
	}
}

// resultRoute says where a runner's result goes: to the job's owner, or if nobody waits there, under a key.
func (c *Core) resultRoute(s *Session, f *wire.JobResult, p *wire.Pass) (laneKey, error) {
	a := c.assigned(s, f.Attempt)
	switch {
	case a == nil || !a.halted.IsZero():
		return laneKey{}, errSuperseded(f.Attempt)
	case a.Keep > 0:
		to := wire.Address{Worker: c.config.Name, Name: resultKey(a.Attempt)}
		p.TTL, a.result = a.Keep, to.String()
		return laneKey{Address: to, key: true}, nil
	}
	c.relay(a, 0, wire.Error{}) // its lines go first
	p.TTL = 0
	return laneKey{Address: wire.Address{Worker: a.owner, Name: resultLane}, graph: true}, nil
}

// checkResultSize refuses a result that would wait for ever for the space of its own input.
func (c *Core) checkResultSize(attempt wire.Attempt, size int64) error {
	input := c.jobs.assignments[attempt].entry.pass
	if input.source != nil || c.config.Arena.SpillDir != "" || size+input.layout.Bytes <= c.arenaLimit {
		return nil
	}
	return wire.Errorf(wire.TooLarge, "a result of %s and its input of %s do not fit the arena of worker %q together; raise --arena or set --spill",
		units.Size(size), units.Size(input.layout.Bytes), c.config.Name)
}
