package jobs

import (
	"cmp"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxLogBytes bounds an attempt's log lines in one tick. More are dropped.
const maxLogBytes = 256 << 10

// assignment is an attempt at a job that this worker has accepted. It keeps its place from then until
// it ends. Its input waits for a runner of a group, or else in a channel, whose core.EntryOwner it then is.
type assignment struct {
	core.Listed
	*wire.JobOffer
	attemptTrace
	f       *Feature
	owner   string
	input   core.Hold // once it has come
	begun   bool
	halted  time.Time // when its owner gave it up
	result  string    // the key that it has published
	pin     Pin       // nil unless it has weights
	secrets []wire.Secret

	entry   *core.Entry
	group   *group
	inGroup fifo.Node[*assignment] // until a runner has it
	runner  *runner

	gathered  wire.JobReport // for the owner
	logBytes  int
	step      string
	stepTimes []time.Time // when each of the gathered steps began
}

// handleOffer answers an offer before it begins to prepare, since that may report at once.
func (f *Feature) handleOffer(from string, offer *wire.JobOffer) {
	ack := f.answerOffer(from, offer)
	f.post(from, ack)
	if a := f.assignments[offer.Attempt]; ack.Preparing && a.pin == nil {
		a.prepare()
	}
	f.capacityChanged(from)
}

func (f *Feature) answerOffer(from string, offer *wire.JobOffer) *wire.JobAck {
	old := f.assignments[offer.Attempt]
	if old != nil && old.owner == from && old.input.Pass == nil {
		return &wire.JobAck{Attempt: offer.Attempt, Plain: old.group == nil, Preparing: f.preparing[old]}
	}
	err := cmp.Or(router.Check(&offer.Demand), wire.CheckName("job", resultKey(offer.Attempt)),
		f.c.Channels.CheckUnreserved(offer.Demand.Channel), router.CheckRun(offer.Run))
	if err == nil && (old != nil || !strings.HasPrefix(offer.Attempt.Job, from+"/")) {
		err = wire.Errorf(wire.Invalid, "the attempt has begun, or the job is not the sender's")
	}
	if err != nil {
		return &wire.JobAck{Attempt: offer.Attempt, Error: wire.AsError(err)}
	}
	fit, ack := f.routing().AnswerOffer(f.advert(from), offer)
	if ack.Error.Code != "" {
		return ack
	}
	a := &assignment{JobOffer: offer, f: f, owner: from}
	f.assignments[offer.Attempt] = a
	switch {
	case offer.Demand.Graph != "":
		a.group = f.graphGroup
	case fit.Group >= 0:
		a.group = f.warmest(fit.Group, &offer.Demand)
	default:
		f.unclaimed[offer.Demand.Channel]++
		return ack
	}
	a.group.active++
	if a.group.active > a.group.capacity() {
		f.config.Wake()
	}
	return ack
}

func resultKey(a wire.Attempt) string { return "job/" + a.Job }

func (f *Feature) takeSecrets(from string, frame *wire.JobSecrets) {
	if a := f.assignments[frame.Attempt]; a != nil && a.owner == from && wire.CheckSecrets(frame.Secrets) == nil {
		a.secrets = frame.Secrets
	}
}

// takeInput queues the input of an attempt, unless that has ended meanwhile. The caller keeps its hold.
func (f *Feature) takeInput(from string, attempt wire.Attempt, input core.Hold) wire.Error {
	a, holds := f.assignments[attempt], &f.c.Holds
	switch {
	case a == nil || a.owner != from || a.input.Pass != nil || f.preparing[a]:
		return errSuperseded(attempt)
	case a.group == nil:
		a.input = holds.Copy(holds.Transit, input)
		a.entry = f.c.Channels.Enqueue(a.Demand.Channel, a.input, 0, a)
	default:
		a.input = holds.Copy(a.group.holder, input)
		a.group.waiting.Push(&a.inGroup, a)
		a.group.wake()
	}
	a.startSpan(input.Pass)
	return wire.Error{}
}

func (a *assignment) Delivered(to *core.Endpoint) { a.begin(to.Name) }

// Returned leaves it to the owner to count the attempts.
func (a *assignment) Returned(by *core.Endpoint, abandoned bool) wire.Error {
	if abandoned {
		return wire.Errorf(wire.Lost, "%s did not finish it", by.Name)
	}
	a.begun = false
	a.f.unclaimed[a.Demand.Channel]++
	a.report(wire.Requeued, wire.Error{})
	a.f.capacityChanged(a.owner)
	return wire.Error{}
}

func (a *assignment) Finished(_ *core.Entry, failure wire.Error) {
	switch failure.Code {
	case "":
		a.end(wire.Completed, failure)
	case wire.Rejected, wire.Purged:
		a.end(wire.Failed, failure)
	default:
		a.end(wire.Interrupted, failure)
	}
}

func (a *assignment) begin(runner string) {
	a.claim()
	a.gathered.Runner = runner
	a.report(wire.Began, wire.Error{})
}

func (a *assignment) claim() {
	if f, channel := a.f, a.Demand.Channel; a.group == nil && !a.begun {
		f.unclaimed[channel]--
		if f.unclaimed[channel] == 0 {
			delete(f.unclaimed, channel)
		}
		f.capacityChanged("")
	}
	a.begun = true
}

// assignedTo returns an attempt that a client is running.
func (f *Feature) assignedTo(s *core.Session, attempt wire.Attempt) *assignment {
	if a := f.assignments[attempt]; a != nil && a.runner != nil && a.runner.session == s {
		return a
	}
	return nil
}

// handleReport takes a runner's report. No text of it goes further with a secret that the runner has been given.
func (a *assignment) handleReport(r *wire.JobReport) {
	hide := func(text string) string { return a.runner.filter.Hide(core.Clip(text)) }
	if r.Step != (wire.JobProgress{}) {
		r.Step.Name = wire.Clip(hide(r.Step.Name), wire.MaxName)
		a.gathered.Step = r.Step
		a.enterStep(r.Step.Name)
	}
	if r.Progress != (wire.JobProgress{}) {
		a.gathered.Progress = wire.JobProgress{Name: "job", Done: r.Progress.Done, Total: r.Progress.Total}
	}
	for _, line := range r.Logs {
		stream := wire.Clip(line.Stream, len(wire.Stderr))
		line = wire.LogLine{Text: core.Clip(line.Text), Micros: a.f.c.Now.UnixMicro(), Step: a.step, Stream: stream}
		a.logBytes += router.LineSize(&line)
		if a.logBytes > maxLogBytes {
			a.gathered.Dropped++
		} else {
			line.Text = hide(line.Text)
			a.gathered.Logs = append(a.gathered.Logs, line)
		}
	}
	switch r.Phase {
	case wire.Completed:
		a.end(r.Phase, wire.Error{})
	case wire.Failed, wire.Interrupted:
		a.end(r.Phase, wire.Errorf(wire.Rejected, "%s failed it: %s", a.runner.name, hide(r.Error.Message)))
	default:
		a.f.unreported.Add(a)
		a.f.due = true
	}
}

// enterStep notes the start of a step, unless the runner is in that step already.
func (a *assignment) enterStep(name string) {
	if name == a.step {
		return
	}
	a.step = name
	if len(a.stepTimes) == wire.MaxSteps {
		a.gathered.Steps, a.stepTimes = a.gathered.Steps[1:], a.stepTimes[1:]
		a.gathered.DroppedSteps++
	}
	a.gathered.Steps = append(a.gathered.Steps, wire.StepStart{Name: name})
	a.stepTimes = append(a.stepTimes, a.f.c.Now)
}

// report sends the owner a phase, which may be zero, and what has gathered.
func (a *assignment) report(phase wire.Phase, why wire.Error) {
	r := a.gathered
	for i, began := range a.stepTimes {
		r.Steps[i].Age = wire.Microseconds(a.f.c.Now.Sub(began))
	}
	a.gathered, a.logBytes, a.stepTimes = wire.JobReport{}, 0, nil
	progressed := r.Step != (wire.JobProgress{}) || r.Progress != (wire.JobProgress{})
	if (phase != 0 || len(r.Logs)+r.Dropped > 0 || progressed) && a.halted.IsZero() {
		r.Attempt, r.Phase, r.Error, r.Result = a.Attempt, phase, why, a.result
		a.f.post(a.owner, &r)
	}
}

// end ends an attempt, and frees its place.
func (a *assignment) end(phase wire.Phase, why wire.Error) {
	f := a.f
	delete(f.assignments, a.Attempt)
	a.endSpan(why)
	delete(f.preparing, a)
	a.secrets = nil
	if a.pin != nil {
		a.pin.Release()
	}
	a.claim()
	if a.entry != nil {
		a.entry.Remove()
	}
	if a.group != nil {
		f.c.Holds.Release(a.input)
		a.inGroup.Remove()
		a.group.active--
		a.group.wake()
	}
	if r := a.runner; r != nil {
		delete(r.jobs, a)
		r.idleSince = f.c.Now
		r.dismissIfRetired()
	}
	a.report(phase, why)
	f.capacityChanged(a.owner)
}

// halt gives back an attempt that has not begun. One that has keeps its place until its runner lets go.
func (a *assignment) halt(urge wire.Urge, reason string) {
	if urge == wire.AtOnce && a.halted.IsZero() {
		a.halted = a.f.c.Now
	}
	switch {
	case !a.begun:
		a.end(wire.Returned, wire.Error{})
	case urge == wire.IfWaiting:
	case a.runner != nil:
		a.runner.session.Tell(&wire.Halt{ID: a.runner.id, Attempt: a.Attempt, Urge: urge, Reason: core.Clip(reason)})
	default:
		a.entry.Withdraw(errSuperseded(a.Attempt))
	}
}

// routeResult says where a runner's result goes: to the job's owner, or if nobody waits there, under a key.
func (f *Feature) routeResult(pass core.Outgoing, attempt wire.Attempt) (target core.Target, _ error) {
	a := f.assignedTo(pass.From, attempt)
	if a == nil || !a.halted.IsZero() {
		return target, errSuperseded(attempt)
	}
	// Such a result would wait for ever for the space of its own input.
	if input := a.input.Pass; input.Source == nil && !f.c.Memory.CanHold(pass.Bytes+input.Layout.Bytes) {
		return target, wire.Errorf(wire.TooLarge, "a result of %s and its input of %s do not fit the arena "+
			"of worker %q together; raise --arena or set --spill",
			units.Size(pass.Bytes), units.Size(input.Layout.Bytes), f.c.Name)
	}
	pass.Frame.TTL = a.Keep
	pass.Frame.Traceparent = cmp.Or(pass.Frame.Traceparent, a.traceparent)
	if a.Keep > 0 {
		target = f.c.Keys.Target(resultKey(attempt))
		a.result = target.Lane.String()
	} else {
		a.report(0, wire.Error{}) // its lines go first
		target.Lane = core.Lane{Address: wire.Address{Worker: a.owner, Name: "(results)"}, Kind: "result"}
		target.Destination = a.shipResult
	}
	target.Exempt = true
	return target, nil
}

func (a *assignment) shipResult(r *core.Route) {
	if a.owner == a.f.c.Name {
		r.Settle(a.f.takeResult(a.owner, a.Attempt, r.Tensors()))
	} else {
		r.ShipToPeer(&wire.Ship{Job: a.Attempt, Result: true})
	}
}
