package jobs_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	kib           = 1 << 10
	weightsBudget = 40 * kib
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// pool is workers that have the feature, and that are all linked.
type pool struct {
	*coretest.Script
	apart   bool // each has a host of its own
	workers []*worker
}

type worker struct {
	*remotetest.Worker
	p       *pool
	weights *weights.Feature
	absent  []string // neighbours that never answer
}

// onOneHostAndApart runs a script with workers that share a host, and again with workers that do not.
func onOneHostAndApart(t *testing.T, script func(p *pool)) {
	for name, apart := range map[string]bool{"one host": false, "apart": true} {
		t.Run(name, func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) {
				script(&pool{Script: s, apart: apart})
				s.RequireIdle()
			})
		})
	}
}

// add starts a worker that runs up to limit jobs at once.
func (p *pool) add(name string, limit int, labels ...string) *worker {
	w := &worker{Worker: remotetest.NewWorker(p.Script, name), p: p}
	neighbours := func() (names []string) {
		w.Do(func() {
			for peer := range w.Peers.Linked() {
				names = append(names, peer.Worker)
			}
		})
		return append(names, w.absent...)
	}
	files := core.Add(w.Core, weights.New(w.Core, weightsBudget, neighbours))
	feature := core.Add(w.Core, jobs.New(w.Core, jobs.Config{
		Profile: label.Profile{Labels: labels}, Limit: limit,
		Wake: func() {}, Neighbours: neighbours, Graphs: func() []string { return nil },
		Weights:    files.Available,
		PinWeights: func(hashes []string, notify func(wire.Error)) jobs.Pin { return files.Pin(hashes, notify) },
	}))
	w.weights = files
	w.Do(func() { files.OnChange = feature.WeightsChanged })
	for _, other := range p.workers {
		if p.apart {
			remotetest.Link(p.Script, w.Worker, other.Worker)
		} else {
			p.Link(w.Worker.Worker, other.Worker.Worker)
		}
	}
	p.workers = append(p.workers, w)
	return w
}

// survey lets the owners learn what has changed at the other workers.
func (p *pool) survey() { p.Sleep(time.Second) }

// work is a job for the channel "work".
func work(labels ...string) wire.Job {
	job := wire.Job{Demand: wire.Demand{Channel: "work"}}
	if len(labels) > 0 {
		job.Demand.Labels = [][]string{labels}
	}
	return job
}

// owner is a client that submits jobs.
type owner struct {
	*coretest.Client
	p    *pool
	jobs map[uint64]*job
}

// job is what its client has been told of a job.
type job struct {
	*coretest.Call
	o      *owner
	number int
	told   wire.JobAnswer
	result []wire.Parcel
}

func (w *worker) owner() *owner { return &owner{w.Client("owner"), w.p, make(map[uint64]*job)} }

func (o *owner) submit(order wire.Job, number int) *job {
	return o.submitPass(order, number, coretest.Pass("", number, kib))
}

func (o *owner) submitPass(order wire.Job, number int, input wire.Pass) *job {
	order.ID = o.LastID + 1
	input.Enclosed = wire.Append(nil, &order)
	j := &job{o: o, number: number}
	j.Call = o.Call(&wire.Send{WantDone: true, NoWait: order.NoWait, Passes: []wire.Pass{input}})
	o.jobs[j.ID] = j
	return j
}

func (j *job) status() wire.JobStatus {
	for _, news := range coretest.Read[*wire.JobNews](j.o.Client) {
		of := j.o.jobs[news.ID]
		of.told, of.result = wire.JobAnswer{}, news.Parcels
		require.NoError(j.o.p, json.Unmarshal(news.Body, &of.told))
	}
	return j.told.Jobs[0]
}

func (j *job) requireState(state string) wire.JobStatus {
	j.o.p.Helper()
	status := j.status()
	require.Equal(j.o.p, state, status.State, status.Reason)
	return status
}

// requireResult checks that a job has completed with the result that attempt.finish gives it.
func (j *job) requireResult() wire.JobStatus {
	j.o.p.Helper()
	status := j.requireState(wire.JobCompleted)
	require.NoError(j.o.p, j.Done())
	j.o.View(j.result[0].Delivery, resultOffset+j.number).Close()
	return status
}

// query asks the job's worker about it.
func query(p *pool, c *coretest.Client, id string, cancel wire.Urge) wire.JobStatus {
	var answer wire.JobAnswer
	require.NoError(p, json.Unmarshal(c.Call(&wire.JobQuery{Job: id, Cancel: cancel}).Reply.Body, &answer))
	return answer.Jobs[0]
}

// runner is a client that takes one job at a time.
type runner struct {
	*coretest.Client
	p *pool
}

func (w *worker) runner(channel string, labels ...string) *runner {
	r := &runner{w.Client("runner"), w.p}
	require.NoError(w.p, r.Call(&wire.Enlist{Channel: channel, Labels: labels}).Err())
	return r
}

// attempt is a job that a runner has.
type attempt struct {
	wire.Attempt
	r      *runner
	number int
	input  *coretest.View
}

// take checks that the runner has been given the numbered job, and no other.
func (r *runner) take(number int) *attempt {
	r.p.Helper()
	assigned := coretest.Read[*wire.Assign](r.Client)
	require.Len(r.p, assigned, 1)
	return &attempt{assigned[0].Attempt, r, number, r.View(assigned[0].Parcels[0].Delivery, number)}
}

const resultOffset = 100 // from the number of an input to that of its result

func (a *attempt) sendResult(size int64) error {
	result := coretest.Pass("", resultOffset+a.number, size)
	result.Enclosed = wire.Append(nil, &wire.JobResult{Attempt: a.Attempt})
	return a.r.Start(result).Err()
}

func (a *attempt) end(phase wire.Phase, why error) {
	a.input.Close()
	a.r.Post(&wire.JobReport{Attempt: a.Attempt, Phase: phase, Error: wire.AsError(why)})
}

func (a *attempt) finish() {
	require.NoError(a.r.p, a.sendResult(kib))
	a.end(wire.Completed, nil)
}

func (r *runner) requireHalt(urge wire.Urge) {
	r.p.Helper()
	halts := coretest.Read[*wire.Halt](r.Client)
	require.Len(r.p, halts, 1)
	require.Equal(r.p, urge, halts[0].Urge)
}

func requireError(t require.TestingT, err error, code wire.Code, texts ...string) {
	for _, text := range texts {
		require.ErrorContains(t, err, text)
	}
	require.ErrorIs(t, err, code)
}
