// Package router finds a place for each job that a worker owns, and follows it to
// its outcome. It is a state machine with no IO, no clock and no lock, and never
// sees a tensor. docs/guides/jobs.md describes the behaviour.
//
// Invariants:
//   - A job has its id before any worker learns of it, and ends exactly once.
//   - It has at most one current attempt, on one worker. Whatever names another
//     attempt, or comes from another worker, changes nothing.
//   - Its input goes only to a worker that has accepted it, so an offer that was
//     given up can never run. The same holds for a preparation that fails, and for its secrets.
//
// Entry points only note what they have unblocked. The caller then calls Advance.
package router

import (
	"cmp"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	defaultAttempts = 3
	maxAttempts     = 100
	maxLive         = 1 << 16

	ackTimeout   = 15 * time.Second
	firstBackoff = 2 * time.Second
	maxBackoff   = time.Minute
	// startTimeout is how long a job waits for a runner to start, if another is free.
	startTimeout = time.Second
	// rematchTimeout is how long jobs wait when what matched them has gone. It may be restarting.
	rematchTimeout = 5 * time.Second
)

// Host carries a Router's effects out. No method may call into the Router.
type Host interface {
	// Post sends a frame to a worker, which may be this one, in order.
	Post(worker string, f wire.Frame)
	// Ship sends a job's input to the worker of its current attempt.
	Ship(j *Job)
	// ListPeers asks for the other workers' names, and must lead to a call of Survey.
	ListPeers()
	// Changed comes for each change of a job's status, and for its log lines. The last has its outcome.
	Changed(j *Job, lines []wire.LogLine)
}

// Job is a job that this worker owns.
type Job struct {
	wire.JobStatus
	// Owner is for the Host's use.
	Owner any

	order      wire.Job
	key        string // of its demand
	number     uint64
	losses     int
	lastLoss   string
	avoid      *place // where it was lost, or could not be prepared
	stopping   bool
	stopReason string

	preparations, setbacks int
	postponed              map[string]postponement // by worker
	stepBegan              time.Time               // or else when its runner began it; zero unless it is running

	// While it waits for a place.
	queue         *demandQueue
	link          fifo.Node[*Job]
	neededRound   uint64 // the first survey that began after it did
	waitBegan     time.Time
	matchDeadline time.Time
	refusals      map[string]string // by worker

	// From an offer until the attempt ends.
	at       *place
	offered  time.Time // zero once it is accepted
	tried    []string
	plain    bool // it is for a channel's own consumers
	recalled bool // from then until it is offered again

	log
}

// Current names the job's current attempt.
func (j *Job) Current() wire.Attempt { return wire.Attempt{Job: j.ID, Number: j.Attempt} }

// Secrets returns the job's secrets, until it has ended.
func (j *Job) Secrets() []wire.Secret { return j.order.Secrets }

// isAt reports whether j, which may be nil, has been offered to a worker in the given attempt.
func (j *Job) isAt(worker string, a wire.Attempt) bool {
	return j != nil && j.Attempt == a.Number && j.at != nil && j.at.name == worker
}

// Router keeps the jobs of one worker.
type Router struct {
	host   Host
	prefix string
	now    time.Time
	count  uint64

	jobs   map[string]*Job
	queues map[string]*demandQueue
	parked map[string]map[*Job]time.Time // by demand, those that are queued, and since when
	live   int
	dirty  bool // a job may be placed, or must fail
	totals wire.JobsStatus

	ended      []*Job
	endedLogs  int
	unrecorded map[string]wire.JobStatus // the states that a pool has yet to acknowledge; nil without a pool

	survey
}

// New returns the router of one life of a worker.
func New(worker string, generation uint64, host Host) *Router {
	r := &Router{
		host: host, prefix: Prefix(worker, generation), jobs: make(map[string]*Job),
		queues: make(map[string]*demandQueue), parked: make(map[string]map[*Job]time.Time),
	}
	r.places = make(map[string]*place)
	r.hosts = make(map[string]map[*place]bool)
	r.self = r.place(worker)
	return r
}

// Prefix is how the ids of the jobs of one life of a worker begin.
func Prefix(worker string, generation uint64) string {
	return fmt.Sprintf("%s/%010x-", worker, generation>>24)
}

// SetTime gives the time of the calls that follow.
func (r *Router) SetTime(now time.Time) { r.now = now }

// Busy reports whether Tick is worth a call soon.
func (r *Router) Busy() bool { return r.live > 0 }

// Admit refuses what Submit cannot take.
func (r *Router) Admit(order *wire.Job) error {
	if r.live >= maxLive {
		return wire.Errorf(wire.TooLarge, "worker %q owns %d unfinished jobs, which is the limit", r.self.name, maxLive)
	}
	return CheckOrder(order)
}

// Submit adds a job that has been admitted.
func (r *Router) Submit(order *wire.Job, owner any) *Job {
	r.count++
	r.live++
	j := &Job{Owner: owner, order: *order, key: Key(&order.Demand), number: r.count}
	j.matchDeadline = r.now.Add(wire.Duration(order.Patience))
	j.JobStatus = wire.JobStatus{
		ID: fmt.Sprint(r.prefix, r.count), Run: order.Run, Demand: order.Demand, Attempt: 1, Submitted: r.now,
	}
	r.jobs[j.ID] = j
	r.wait(j)
	r.setState(j, wire.JobPending)
	return j
}

func (r *Router) setState(j *Job, state string) {
	j.State = state
	r.remember(j)
	r.host.Changed(j, nil)
}

// Current returns the job of an attempt, if that is its current one and the worker has it.
func (r *Router) Current(worker string, a wire.Attempt) *Job {
	if j := r.jobs[a.Job]; j.isAt(worker, a) && j.offered.IsZero() {
		return j
	}
	return nil
}

// Report takes a worker's report on an attempt.
func (r *Router) Report(worker string, f *wire.JobReport) {
	j := r.Current(worker, f.Attempt)
	if j == nil {
		return
	}
	if j.State == wire.JobPreparing {
		r.preparationReport(j, f)
		return
	}
	r.addSteps(j, f)
	if len(f.Logs)+f.Dropped > 0 || f.Progress != (wire.JobProgress{}) || f.Step != (wire.JobProgress{}) {
		j.Progress, j.Step = cmp.Or(f.Progress, j.Progress), cmp.Or(f.Step, j.Step)
		j.Progress.Name, j.Step.Name = "", wire.Clip(j.Step.Name, wire.MaxName)
		r.host.Changed(j, j.add(f.Logs, f.Dropped))
	}
	why := wire.Clip(f.Error.Message, wire.MaxReason)
	switch f.Phase {
	case wire.Began:
		r.unpark(j)
		j.Runner, j.Reason = wire.Clip(f.Runner, 2*wire.MaxName), ""
		j.stepBegan = r.now
		r.setState(j, wire.JobRunning)
	case wire.Requeued:
		j.Requeues++
		j.stepBegan = time.Time{}
		j.Runner, j.recalled = "", false
		r.queue(j)
	case wire.Completed:
		j.Result = wire.Clip(f.Result, 2*wire.MaxName)
		r.end(j, wire.Error{})
	case wire.Failed:
		r.end(j, wire.Errorf(wire.Rejected, "on worker %q, %s", worker, why))
	case wire.Interrupted:
		r.lose(j, fmt.Sprintf("on worker %q, %s", worker, why))
	case wire.Refused:
		j.refuse(worker, why)
		r.retry(j)
	case wire.Returned, wire.Unprepared:
		r.retry(j)
	}
}

// lose counts an attempt that may have run in part.
func (r *Router) lose(j *Job, why string) {
	j.avoid, j.lastLoss = j.at, why
	j.losses++
	if !j.stopping {
		r.endSteps(j, wire.StepLost, why)
	}
	if j.losses >= cmp.Or(j.order.Attempts, defaultAttempts) {
		r.end(j, wire.Errorf(wire.Lost, "it has no attempts left, of %d; the last ended because %s", j.losses, why))
		return
	}
	r.retry(j)
	if !j.Over() {
		r.totals.Retries++
	}
}

// retry begins the next attempt.
func (r *Router) retry(j *Job) {
	if j.stopping {
		r.end(j, j.cancellation())
		return
	}
	r.endSteps(j, wire.StepLost, "its worker gave it back")
	j.Attempt, j.Requeues = j.Attempt+1, 0
	r.restart(j)
}

// restart takes a job away from its worker, to wait for another.
func (r *Router) restart(j *Job) {
	r.leave(j)
	j.Worker, j.Runner, j.Reason, j.Progress, j.Step = "", "", "", wire.JobProgress{}, wire.JobProgress{}
	j.matchDeadline = r.now.Add(rematchTimeout)
	r.wait(j)
	r.setState(j, wire.JobPending)
}

// leave takes a job out of its queue, or away from its worker.
func (r *Router) leave(j *Job) {
	if j.link.Listed() && j.order.NoWait {
		j.queue.noWait--
	}
	j.link.Remove()
	if j.at != nil {
		delete(j.at.jobs, j)
		delete(j.at.offers, j)
	}
	r.unpark(j)
	j.queue, j.at, j.offered = nil, nil, time.Time{}
	r.dirty = true
}

func (j *Job) cancellation() wire.Error {
	return wire.Errorf(wire.Cancelled, "%s", j.withStopReason("it was cancelled"))
}

func (j *Job) withStopReason(text string) string {
	if j.stopReason == "" {
		return text
	}
	return text + ": " + j.stopReason
}

// Cancel ends a job that has not begun. One that has is asked to stop, and unless
// the urge is AtOnce, ends when it does: it may yet complete. It keeps the first reason that it is given.
func (r *Router) Cancel(j *Job, urge wire.Urge, reason string) {
	if j.Over() {
		return
	}
	j.stopping = true
	if j.stopReason == "" && reason != "" {
		var filter redact.Filter
		filter.Add(j.Secrets())
		j.stopReason = filter.Hide(wire.Clip(reason, wire.MaxStepReason))
	}
	if urge == wire.AtOnce || j.State == wire.JobPending || j.State == wire.JobPreparing {
		r.Abort(j, j.cancellation())
		return
	}
	r.halt(j, wire.Gracefully)
	j.Reason = j.withStopReason("it has been asked to stop")
	r.host.Changed(j, nil)
}

// Expire ends a job at its deadline.
func (r *Router) Expire(j *Job, after time.Duration) {
	why := wire.Errorf(wire.Expired, "it was still %s at its deadline of %v", j.State, after)
	reason := r.Status(j).Reason
	if j.queue != nil && j.queue.why.Code != "" {
		why = wire.Errorf(j.queue.why.Code, "for %v, %s", after, reason)
	} else if reason != "" {
		why.Message += "; " + reason
	}
	r.Abort(j, why)
}

// Abort ends a job now, unless it has ended.
func (r *Router) Abort(j *Job, why wire.Error) {
	if j.at != nil {
		r.halt(j, wire.AtOnce)
	}
	if !j.Over() {
		r.end(j, why)
	}
}

// AbortAll ends every job.
func (r *Router) AbortAll(why wire.Error) {
	for _, j := range r.jobs {
		r.Abort(j, why)
	}
}

func (r *Router) end(j *Job, failure wire.Error) {
	if j.stopping && failure.Code != "" {
		failure = j.cancellation()
	}
	r.leave(j)
	r.live--
	j.Code, j.Reason, j.Ended = failure.Code, failure.Message, r.now
	j.refusals, j.postponed, j.tried, j.avoid = nil, nil, nil, nil
	j.order.Secrets = nil
	outcome := wire.JobFailed
	switch failure.Code {
	case "":
		r.totals.Completed++
		outcome = wire.JobCompleted
	case wire.Cancelled:
		r.totals.Cancelled++
		outcome = wire.JobCancelled
	default:
		r.totals.Failed++
	}
	r.endSteps(j, outcome, failure.Message)
	r.setState(j, outcome)
	j.Owner = nil
	r.retire(j)
}

// Tick gives up what has waited too long.
func (r *Router) Tick() {
	for _, p := range r.places {
		for j := range p.offers {
			if r.now.Sub(j.offered) >= ackTimeout {
				r.declined(j, wire.Errorf(wire.Unavailable, "it did not answer within %v", ackTimeout), "")
			}
		}
	}
	r.tickSurvey()
	r.dirty = true
}

// Totals counts the jobs that this worker owns.
func (r *Router) Totals() wire.JobsStatus {
	totals := r.totals
	for _, p := range r.places {
		totals.Placed += len(p.jobs) - len(p.offers)
	}
	totals.Pending, totals.Unrecorded = r.live-totals.Placed, len(r.unrecorded)
	return totals
}
