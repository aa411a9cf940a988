package router

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func (r *Router) offer(j *Job, to *place) {
	r.leave(j)
	j.at, j.offered = to, r.now
	to.jobs[j], to.offers[j] = true, true
	r.host.Post(to.name, &wire.JobOffer{
		Attempt: j.Current(), Demand: j.Demand, Tried: j.tried, Keep: j.order.Keep, Run: j.Run,
	})
}

// Ack takes a worker's answer to an offer.
func (r *Router) Ack(worker string, f *wire.JobAck) {
	switch j := r.jobs[f.Attempt.Job]; {
	case !j.isAt(worker, f.Attempt):
		if f.Error.Code == "" { // too late: it must not keep the place
			r.host.Post(worker, &wire.Halt{Attempt: f.Attempt, Urge: wire.AtOnce})
		}
	case j.offered.IsZero():
	case f.Error.Code != "":
		r.declined(j, f.Error, f.Next)
	default:
		delete(j.at.offers, j)
		j.at.take(&j.Demand)
		j.at.backoff.Reset()
		j.offered, j.Worker, j.plain = time.Time{}, worker, f.Plain
		if f.Preparing {
			r.beginPreparation(j)
			return
		}
		r.queue(j)
		r.host.Ship(j)
	}
}

// queue notes that a job waits on the worker that has it.
func (r *Router) queue(j *Job) {
	j.Reason = fmt.Sprintf("it waits for a runner on worker %q", j.Worker)
	if j.plain {
		j.Reason = fmt.Sprintf("it waits for a consumer of %s/%s", j.Worker, j.Channel)
	}
	if r.parked[j.key] == nil {
		r.parked[j.key] = make(map[*Job]time.Time)
	}
	r.parked[j.key][j] = r.now
	r.dirty = true
	r.setState(j, wire.JobQueued)
}

// declined follows a reroute, unless that has gone on for too long or in a circle.
func (r *Router) declined(j *Job, why wire.Error, next string) {
	p := j.at
	if why.Code != wire.Full && why.Code != wire.NotFound {
		p.backoffEnd = r.now.Add(p.backoff.NextBackOff())
		j.refuse(p.name, why.Message)
	} else if p.advert != nil {
		p.advert.Free = 0 // until the advert that follows
	}
	j.tried = append(j.tried, p.name)
	switch {
	case wire.CheckWorkerName(next) != nil || slices.Contains(j.tried, next) || j.refusals[next] != "":
	case r.now.Before(j.postponed[next].until):
	case len(j.tried) < wire.HopLimit:
		r.offer(j, r.place(next))
		return
	case j.refusals[p.name] != "":
		j.refusals[p.name] += ", and " + hopLimit(j.tried)
	}
	r.leave(j)
	r.wait(j)
}

// hopLimit says that a job has been passed on too often.
func hopLimit(tried []string) string {
	return fmt.Sprintf("the job has reached the hop limit of %d, by %s", wire.HopLimit, strings.Join(tried, ", "))
}

func (j *Job) refuse(worker, why string) {
	if j.refusals == nil {
		j.refusals = make(map[string]string)
	}
	j.refusals[worker] = wire.Clip(cmp.Or(why, "it gave no reason"), wire.MaxReason)
}
