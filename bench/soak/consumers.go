package soak

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// graphFile has a speculating loop, whose outputs both stay in the runner and go
// to the client, and then an edge between workers. Each node has a killable replica.
const graphFile = `
name: soak
inputs: [x]
admission: {active: 16}
walks:
  main:
    - loop: turns
      max: 3
      body: [{node: turn, speculate: true, inputs: [x], outputs: {x: [turn, client]}}]
      final: {x: last}
    - {node: last, inputs: [x], outputs: {y: client}}
placement:
  - {nodes: [turn], workers: [a, c]}
  - {nodes: [last], workers: [b, d]}
`

const (
	graphName  = "soak"
	turns      = 3
	jobChannel = "work"
	attemptKey = "attempt" // in the metadata of a job's result
	// smallTensor bounds those of requests and jobs, whose results need room beside their inputs.
	smallTensor = arenaSize / 64
)

// after is the id of a request's tensor, or a job's, after some steps.
func after(id string, steps int) string { return fmt.Sprint(id, "+", steps) }

// stepsBefore returns how many steps a request has taken when a node runs.
func stepsBefore(loops []uint32) int {
	if len(loops) == 0 {
		return turns
	}
	return int(loops[0])
}

func (a *actor) serveGraph(ctx context.Context, c *client.Client) error {
	node := func(output string) client.Node {
		return client.Node{MaxBatch: 8, Handle: func(ctx context.Context, batch []*client.Task) error {
			var views []*view
			for _, task := range batch {
				id, steps := string(task.Params), stepsBefore(task.Loops)
				views = append(views, a.verifyView(after(id, steps), task.Inputs("x"), func() {}))
				task.Output(output, sealed(after(id, steps+1), a.size(smallTensor))...)
			}
			a.compute(ctx, views...)
			return nil
		}}
	}
	nodes := map[string]client.Node{"turn": node("x"), "last": node("y")}
	// A worker that was stopped may read this runner's offer before it reads the EOF of the one that died meanwhile.
	for began := time.Now(); ; wait.Sleep(ctx, 10*time.Millisecond) {
		err := c.Serve(ctx, client.Runner{Graph: graphName, Nodes: nodes})
		if !errors.Is(err, wire.Busy) || time.Since(began) > timeout {
			return err
		}
	}
}

func (a *actor) serveJobs(ctx context.Context, c *client.Client) error {
	channel := jobChannel
	announce := func() {}
	if a.Role == supervisedRole {
		channel = supervisedChannel
		announce = sync.OnceFunc(func() { a.record(entry{Event: serving}) })
	}
	handle := func(ctx context.Context, job *client.Assignment) error {
		announce()
		id := job.Input.Metadata()[idKey]
		a.record(entry{Event: ran, ID: id, To: toJobs, Attempt: job.Attempt})
		if err := job.Step("verify", 0, 1); err != nil {
			return err
		}
		for _, hash := range job.Weights {
			if err := a.verifyPrepared(ctx, c, hash); err != nil {
				return err
			}
		}
		a.compute(ctx, a.verifyView(after(id, 0), job.Input.Tensors(), func() {}))
		metadata := map[string]string{attemptKey: strconv.Itoa(job.Attempt)}
		job.SetResult(sealed(after(id, 1), a.size(smallTensor), a.size(smallTensor)), metadata)
		return nil
	}
	return c.ServeJobs(ctx, client.JobRunner{Channel: channel, Concurrency: 4, Handle: handle})
}

// compute takes a while over inputs, which the library releases afterwards.
func (a *actor) compute(ctx context.Context, inputs ...*view) {
	if a.oneIn(20) {
		wait.Sleep(ctx, a.upTo(200*time.Millisecond))
	}
	for _, v := range inputs {
		a.releaseView(v)
	}
}

const inbox = "inbox"

func (a *actor) consume(ctx context.Context, c *client.Client) error {
	for {
		passes, err := c.RecvMany(ctx, inbox, 1+a.below(4))
		if err != nil {
			return err
		}
		for _, p := range passes {
			a.take(p)
		}
	}
}

// take ends a pass in one of the ways that there are. Each fails only if the worker has gone.
func (a *actor) take(p *client.Pass) {
	id := p.Metadata()[idKey]
	tell := func(event event) { a.record(entry{Event: event, ID: id, To: a.Worker, Redelivered: p.Redelivered()}) }
	tell(received)
	v := a.verifyPass(id, p)
	switch n := a.below(100); {
	case n < 2:
		tell(requeued)
		_ = p.Requeue()
	case n < 4:
		tell(failed)
		_ = p.Fail("the consumer felt like it")
	case n < 50: // it stays unfinished while it is kept, for a fault to find
		v.release = func() {
			tell(finished)
			_ = p.Close()
		}
		a.keep(v, time.Second)
		return
	default:
		tell(finished)
		_ = p.Finish()
	}
	if p.Len() > 1 && a.oneIn(2) {
		a.check("before release", id, v.tensors, 0)
		_ = p.Release(v.tensors[0].Name)
		v.released = 1
	}
	a.keep(v, longestHold)
}
