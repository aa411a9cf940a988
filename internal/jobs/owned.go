package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// inputShare is divided among the demands that have jobs, so that one's backlog
	// does not keep the others out, and results still find room.
	inputShare = "jobs"
	// maxDemands bounds those, since each change of capacity looks at all of them.
	maxDemands = 1024
)

// ownedJob is a job that a client of this worker has submitted. Its pass is held
// until the job ends, so that it can be tried again, and is done then.
type ownedJob struct {
	core.Listed
	*router.Job
	f        *Feature
	route    *core.Route
	input    core.Hold
	deadline *time.Timer

	shippedTo *core.Peer // the latest attempt's input, until that peer has accepted it
	shipment  uint64

	session  *core.Session // nil once it wants no more news
	id       uint64
	detached bool
	lines    []wire.LogLine // that it has yet to be told
	result   core.Hold      // while the job is being ended
}

func (f *Feature) routeJob(s *core.Session, job *wire.Job) (core.Target, error) {
	job.Demand.SecretNames = nil
	for _, secret := range job.Secrets {
		job.Demand.SecretNames = append(job.Demand.SecretNames, secret.Name)
	}
	address := wire.Address{Worker: f.c.Name, Name: "(jobs for " + job.Demand.Channel + job.Demand.Graph + ")"}
	target := core.Target{
		Lane:        core.Lane{Address: address, Kind: "job " + router.Key(&job.Demand)},
		Share:       inputShare,
		Destination: func(r *core.Route) { f.submit(r, job) },
	}
	if !f.c.Gates.InUse(target.Lane) && f.c.Gates.Sharing(inputShare) >= maxDemands {
		return target, wire.Errorf(wire.TooLarge,
			"worker %q owns jobs with %d combinations of channel, labels and weights, which is the limit",
			f.c.Name, maxDemands)
	}
	return target, cmp.Or(f.router.Admit(job), s.Admit(core.BaseClaim+core.TensorOverhead)) // it may keep the result
}

func (f *Feature) submit(r *core.Route, job *wire.Job) {
	s := r.From()
	err := f.routing().Admit(job)
	if err == nil && (f.owned[s][job.ID] != nil || s.Leaving && job.Keep == 0) {
		err = wire.Errorf(wire.Closed, "%s is closing, or uses id %d already", s.Name, job.ID)
	}
	if err != nil {
		r.Settle(wire.AsError(err))
		return
	}
	o := &ownedJob{f: f, route: r, input: r.TakeTensors(), id: job.ID, detached: job.Keep > 0}
	f.c.Holds.Store.Transfer(o.input.ID, f.holder)
	if !s.Leaving {
		o.session = s
		f.owned.Add(s, job.ID, o)
	}
	if ttl := r.TTL(); ttl > 0 {
		o.deadline = f.c.After(ttl, func() { f.routing().Expire(o.Job, ttl) })
	}
	o.Job = f.routing().Submit(job, o)
	r.Annotate("tensorferry.job", o.ID)
	r.Accept()
}

// disown ends a client's interest in its job, and the job too unless it is detached.
func (o *ownedJob) disown() {
	o.forgetClient()
	if !o.detached {
		o.f.routing().Cancel(o.Job, wire.Gracefully, "")
	}
}

func (o *ownedJob) forgetClient() {
	delete(o.f.owned[o.session], o.id)
	o.session = nil
}

func (o *ownedJob) tellClient() {
	if to := o.session; to != nil {
		news := &wire.JobNews{ID: o.id, Last: o.Over()}
		news.Body, _ = json.Marshal(wire.JobAnswer{Jobs: []wire.JobStatus{o.f.router.Status(o.Job)}, Logs: o.lines})
		if o.result.Pass != nil {
			news.Parcels = []wire.Parcel{{Delivery: to.Deliver(0, o.result)}}
		}
		to.Tell(news)
	}
	o.lines = nil
}

// takeResult completes a job, if the result is that of its current attempt. The
// client gets it in the same step, so it is not lost with the worker that made it.
func (f *Feature) takeResult(from string, attempt wire.Attempt, result core.Hold) wire.Error {
	j := f.routing().Current(from, attempt)
	if j == nil {
		return errSuperseded(attempt)
	}
	j.Owner.(*ownedJob).result = result
	f.routing().Report(from, &wire.JobReport{Attempt: attempt, Phase: wire.Completed})
	return wire.Error{}
}

func errSuperseded(a wire.Attempt) wire.Error {
	return wire.Errorf(wire.Cancelled, "attempt %d of job %.100s has been given up", a.Number, a.Job)
}

// inputShipped learns whether a peer could take an input that it had accepted.
func (f *Feature) inputShipped(p *core.Peer, shipped *wire.Shipped) {
	o := f.shipments[shipped.Shipment]
	if o == nil || o.shippedTo != p {
		return
	}
	o.forgetShipment()
	if shipped.Error.Code != "" {
		f.post(p.Worker, &wire.Halt{Attempt: o.Current(), Urge: wire.AtOnce})
		f.routing().Report(p.Worker, &wire.JobReport{Attempt: o.Current(), Phase: wire.Refused, Error: shipped.Error})
	}
}

func (o *ownedJob) forgetShipment() {
	delete(o.f.shipments, o.shipment)
	o.shippedTo = nil
}

// routerHost is the router's router.Host.
type routerHost struct{ f *Feature }

func (h routerHost) Post(worker string, frame wire.Frame) {
	if worker != h.f.c.Name {
		if p := h.f.c.Peers.Dial(worker); !p.Up() {
			h.f.unsent[p] = append(h.f.unsent[p], frame)
		}
	}
	h.f.post(worker, frame)
}

// checkTaker turns an acceptance into a refusal if the worker's release would run the job without a part of it.
func (f *Feature) checkTaker(worker string, ack *wire.JobAck) *wire.JobAck {
	j, err := f.router.Find(ack.Attempt.Job)
	if err != nil || j.Over() || ack.Error.Code != "" {
		return ack
	}
	p := f.c.Peers.Find(worker)
	err = p.CheckDTypes(j.Owner.(*ownedJob).input.Pass)
	if len(j.SecretNames)+len(j.Weights) > 0 {
		err = p.Lacks("secrets or weights for jobs")
	}
	if err == nil {
		return ack
	}
	f.post(worker, &wire.Halt{Attempt: ack.Attempt, Urge: wire.AtOnce})
	return &wire.JobAck{Attempt: ack.Attempt, Error: wire.AsError(err)}
}

func (h routerHost) Ship(j *router.Job) {
	f, o := h.f, j.Owner.(*ownedJob)
	secrets := &wire.JobSecrets{Attempt: j.Current(), Secrets: j.Secrets()}
	if j.Worker == f.c.Name {
		f.takeSecrets(j.Worker, secrets)
		_ = f.takeInput(j.Worker, j.Current(), o.input) // if the attempt has ended, its report is on the way
		return
	}
	to := f.c.Peers.Find(j.Worker)
	if len(secrets.Secrets) > 0 {
		to.Tell(secrets)
	}
	described := to.Deliver(0, o.input)
	to.Tell(&wire.Ship{Channel: j.Channel + j.Graph, Pass: described, Job: j.Current()})
	o.shippedTo, o.shipment = to, described.ID
	f.shipments[o.shipment] = o
}

func (h routerHost) ListPeers() {
	var others []string
	h.f.c.Go(func(context.Context) { others = h.f.config.Neighbours() }, func() { h.f.routing().Survey(others) })
}

func (h routerHost) Changed(j *router.Job, lines []wire.LogLine) {
	f, o := h.f, j.Owner.(*ownedJob)
	o.lines = append(o.lines, lines...)
	if o.shippedTo != nil && (j.Over() || j.State == wire.JobPending) {
		o.shippedTo.Tell(&wire.Revoke{Shipment: o.shipment})
		o.forgetShipment()
	}
	wait.Wake(f.recorder)
	if !j.Over() {
		f.news.Add(o)
		return
	}
	o.tellClient()
	o.forgetClient()
	core.Stop(o.deadline)
	f.c.Holds.Release(o.input)
	o.route.Settle(wire.AsError(j.Err()))
	o.route, o.input, o.result = nil, core.Hold{}, core.Hold{}
}

// Record has the states of this worker's jobs kept until they are acknowledged,
// and returns a channel that says when there may be a new one.
func (f *Feature) Record() <-chan struct{} {
	f.c.Do(f.router.Record)
	return f.recorder
}

// Unrecorded acknowledges some states, and returns up to most of those that are left.
func (f *Feature) Unrecorded(acknowledged []wire.JobStatus, most int) (left []wire.JobStatus) {
	f.c.Do(func() {
		f.router.Recorded(acknowledged)
		left = f.router.Unrecorded(most)
	})
	return left
}
