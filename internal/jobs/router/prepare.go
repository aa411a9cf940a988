package router

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// A preparation that fails has run nothing, so the job moves on within the same attempt. It cannot do so
// for ever: a worker that failed for a lasting cause is not asked again, and the other failures are counted.
const (
	maxSetbacks     = 10
	firstSetbackGap = time.Second
)

// beginPreparation notes that the worker which has accepted a job is getting its weights.
func (r *Router) beginPreparation(j *Job) {
	j.preparations++
	j.Reason = fmt.Sprintf("worker %q is getting its weights", j.Worker)
	j.Step = wire.JobProgress{Name: wire.StepPrepare}
	j.beginStep(wire.StepPrepare, j.preparations, r.now)
	r.setState(j, wire.JobPreparing)
}

// preparationReport takes a report on a job that is being prepared.
func (r *Router) preparationReport(j *Job, f *wire.JobReport) {
	why := wire.Errorf(f.Error.Code, "%s", cmp.Or(wire.Clip(f.Error.Message, wire.MaxReason), "it gave the job back"))
	switch {
	case f.Phase == 0:
		j.Step.Done, j.Step.Total = f.Step.Done, f.Step.Total
		r.host.Changed(j, nil)
	case f.Phase == wire.Prepared:
		j.Step = wire.JobProgress{}
		j.EndStep(r.now, wire.JobCompleted, "")
		r.queue(j)
		r.host.Ship(j)
	case f.Phase == wire.Unprepared && why.Code != wire.Full, f.Phase == wire.Refused:
		j.refuse(j.Worker, "it could not prepare the job: "+why.Message)
		j.EndStep(r.now, wire.JobFailed, why.Message)
		r.move(j)
	default:
		r.setback(j, wire.JobFailed, why)
	}
}

// setback moves a job whose preparation has failed for a cause that may pass, and leaves that worker alone for a while.
func (r *Router) setback(j *Job, outcome string, why wire.Error) {
	j.EndStep(r.now, outcome, why.Message)
	j.setbacks++
	if j.setbacks >= maxSetbacks {
		r.end(j, wire.Errorf(cmp.Or(why.Code, wire.Unavailable),
			"%d preparations have failed; the last, on worker %q, because %s", j.setbacks, j.Worker, why.Message))
		return
	}
	if j.postponed == nil {
		j.postponed = make(map[string]postponement)
	}
	gap := min(firstSetbackGap<<(j.setbacks-1), maxBackoff)
	j.postponed[j.Worker] = postponement{r.now.Add(gap), wire.Clip(why.Message, wire.MaxStepReason)}
	r.move(j)
}

// postponement is until when a job is not offered to a worker again, and why.
type postponement struct {
	until time.Time
	why   string
}

// move has a job that could not be prepared wait for another place.
func (r *Router) move(j *Job) {
	j.Moves++
	j.avoid = j.at
	r.restart(j)
}

// mayOffer reports whether a worker has neither refused a job nor lately failed to prepare it.
func (r *Router) mayOffer(j *Job, p *place) bool {
	return j.refusals[p.name] == "" && !r.now.Before(j.postponed[p.name].until)
}

// held returns the bytes of a demand's weights that a worker need not pull, and whether those are all.
func (p *place) held(d *wire.Demand) (bytes int64, all bool) {
	found := 0
	for _, hash := range d.Weights {
		if size, has := p.hasOrBorrows(hash); has {
			found++
			bytes += size
		}
	}
	return bytes, found == len(d.Weights)
}

// hasOrBorrows looks for weights at a worker, and at the others of its host that are not about to leave.
func (p *place) hasOrBorrows(hash string) (bytes int64, found bool) {
	if size, has := p.has(hash); has {
		return size, true
	}
	for lender := range p.sameHost {
		if size, has := lender.has(hash); has && !lender.advert.Draining && !lender.advert.Finishing {
			return size, true
		}
	}
	return 0, false
}

func (p *place) has(hash string) (bytes int64, found bool) {
	if p.advert == nil {
		return 0, false
	}
	at, found := slices.BinarySearchFunc(p.advert.Weights, hash,
		func(w wire.HeldWeights, hash string) int { return cmp.Compare(w.Hash, hash) })
	if !found {
		return 0, false
	}
	return min(p.advert.Weights[at].Bytes, wire.MaxBytes), true
}

func (p *place) hasWeights(d *wire.Demand) bool {
	_, all := p.held(d)
	return all
}
