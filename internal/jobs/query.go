package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// answerTimeout is how long a query about a run waits for the other workers.
const answerTimeout = 5 * time.Second

func (f *Feature) query(from *core.Endpoint, q *wire.JobQuery) {
	name, here := from.Locate(q, &q.ID, q.Job)
	if !here {
		return
	}
	if q.Run != "" {
		f.queryRun(from, q)
		return
	}
	body, err := f.answerQuery(name, q)
	from.Tell(&wire.Reply{ID: q.ID, Body: body, Error: wire.AsError(err)})
}

func (f *Feature) answerQuery(name string, q *wire.JobQuery) ([]byte, error) {
	r := f.routing()
	if name == "*" && q.Cancel == 0 && !q.Logs {
		return encodeList(wire.JobAnswer{Jobs: r.Latest()})
	}
	j, err := r.Find(q.Job)
	if err != nil {
		return nil, err
	}
	if q.Cancel != 0 {
		r.Cancel(j, q.Cancel, q.Reason)
	}
	answer := wire.JobAnswer{Jobs: []wire.JobStatus{r.Status(j)}}
	if q.Logs {
		answer.Logs = j.Logs(q.After)
	}
	return json.Marshal(answer)
}

// encodeList encodes many jobs. It leaves their histories out if there is no room for them.
func encodeList(answer wire.JobAnswer) ([]byte, error) {
	for i := range answer.Jobs {
		answer.Jobs[i].Abridge()
	}
	body, err := json.Marshal(answer)
	if len(body) > wire.MaxDescription {
		for i := range answer.Jobs {
			j := &answer.Jobs[i]
			j.DroppedSteps += len(j.History)
			j.History = nil
		}
		body, err = json.Marshal(answer)
	}
	if len(body) > wire.MaxDescription {
		return nil, wire.Errorf(wire.TooLarge, "%d jobs are too many to list at once", len(answer.Jobs))
	}
	return body, err
}

// runQuery lists or cancels the jobs of a run: this worker's, and perhaps those of all the others.
type runQuery struct {
	core.Wait
	f       *Feature
	request wire.JobQuery // with the id by which the others know it
	answer  wire.JobAnswer
	awaited map[*core.Peer]bool
	lost    []string          // the workers that the pool has lost
	bodies  map[string][]byte // the others' answers, by worker
	timer   *time.Timer
	ended   bool
}

func (f *Feature) queryRun(from *core.Endpoint, request *wire.JobQuery) {
	if err := wire.CheckName("run", request.Run); err != nil {
		from.Reply(request.ID, err)
		return
	}
	q := &runQuery{f: f, request: *request, awaited: make(map[*core.Peer]bool), bodies: make(map[string][]byte)}
	if !from.BeginWait(&q.Wait, request.ID, request.Run, request.Reason) {
		return
	}
	q.request.ID, q.request.Everywhere = f.c.NextID(), false
	q.OnCancel = q.explain
	q.OnEnd = func() {
		q.ended = true
		q.stopWaiting()
	}
	q.answer.Jobs = f.routing().OfRun(request.Run, request.Cancel, request.Reason)
	if !request.Everywhere || from.Peer != nil {
		q.finish()
		return
	}
	var others, lost []string
	known := true
	f.c.Go(func(context.Context) {
		others = f.config.Neighbours()
		if f.config.Lost != nil { // second, so that a worker which is lost meanwhile is in one list at least
			lost, known = f.config.Lost()
		}
	}, func() {
		if !known {
			q.noAnswer("those of the pool",
				fmt.Errorf("worker %q has not reached a coordinator since it started", f.c.Name))
		}
		q.lost = lost
		q.askAll(append(others, lost...)) // one may be lost only to its coordinator
	})
}

// explain says what a query that is given up was waiting for.
func (q *runQuery) explain() wire.Error {
	var silent []string
	for p := range q.awaited {
		silent = append(silent, p.Worker)
	}
	if len(silent) == 0 {
		return wire.Errorf(wire.Cancelled, "still gathering the run's jobs")
	}
	slices.Sort(silent)
	return wire.Errorf(wire.Cancelled, "still waiting for these workers: %s", core.Clip(strings.Join(silent, ", ")))
}

// predatesRuns reports whether a peer's release has no runs, so that it owns no job of one.
func predatesRuns(p *core.Peer) bool { return p.Lacks("runs of jobs") != nil }

func (q *runQuery) askAll(workers []string) {
	if q.ended {
		return
	}
	c := q.f.c
	for p := range c.Peers.Linked() { // a link can outlive the pool's news of it
		q.awaited[p] = true
	}
	for _, worker := range workers {
		q.awaited[c.Peers.Dial(worker)] = true
	}
	maps.DeleteFunc(q.awaited, func(p *core.Peer, _ bool) bool { return predatesRuns(p) })
	for p := range q.awaited {
		request := q.request
		request.Job = p.Worker + "/*"
		routerHost{q.f}.Post(p.Worker, &request)
	}
	if len(q.awaited) == 0 {
		q.finish()
		return
	}
	q.f.runQueries[q.request.ID] = q
	q.timer = c.After(answerTimeout, func() {
		for p := range q.awaited {
			q.answered(p, nil, wire.Errorf(wire.Unavailable, "it did not answer within %v", answerTimeout))
		}
	})
}

// answered takes a worker's answer, or the reason why there is none.
func (q *runQuery) answered(p *core.Peer, body []byte, failure wire.Error) {
	if !q.awaited[p] {
		return
	}
	delete(q.awaited, p)
	switch {
	case predatesRuns(p): // its link has come up since it was asked
	case failure.Code == "":
		q.bodies[p.Worker] = slices.Clone(body)
	case slices.Contains(q.lost, p.Worker):
		q.noAnswer(p.Worker, fmt.Errorf("the pool has lost it, and %w", failure))
	default:
		q.noAnswer(p.Worker, failure)
	}
	if len(q.awaited) == 0 {
		q.finish()
	}
}

func (q *runQuery) noAnswer(worker string, why error) {
	q.answer.Unanswered = append(q.answer.Unanswered, core.Clip(fmt.Sprintf("%s: %v", worker, why)))
}

func (q *runQuery) stopWaiting() {
	delete(q.f.runQueries, q.request.ID)
	core.Stop(q.timer)
	clear(q.awaited)
}

// finish answers the query. A run may have many jobs, so their JSON is handled without the lock.
func (q *runQuery) finish() {
	q.stopWaiting()
	var body []byte
	var err error
	q.f.c.Go(func(context.Context) { body, err = q.merge() }, func() {
		if !q.ended {
			q.End()
			q.From.Tell(&wire.Reply{ID: q.ID, Body: body, Error: wire.AsError(err)})
		}
	})
}

func (q *runQuery) merge() ([]byte, error) {
	for worker, body := range q.bodies {
		var theirs wire.JobAnswer
		if err := json.Unmarshal(body, &theirs); err != nil {
			q.noAnswer(worker, err)
		}
		ofAnotherRun := func(j wire.JobStatus) bool { return j.Run != q.request.Run }
		q.answer.Jobs = append(q.answer.Jobs, slices.DeleteFunc(theirs.Jobs, ofAnotherRun)...)
	}
	slices.SortStableFunc(q.answer.Jobs, func(a, b wire.JobStatus) int {
		return cmp.Compare(a.Submitted.UnixNano(), b.Submitted.UnixNano())
	})
	slices.Sort(q.answer.Unanswered)
	return encodeList(q.answer)
}
