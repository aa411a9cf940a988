package graph_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// chain has one node on worker a, which feeds one on worker b.
const chain = `{name: g, inputs: [x], placement: [{nodes: first, workers: a}, {nodes: second, workers: b}],
walks: {only: [{node: first, inputs: x, outputs: {y: second}}, {node: second, inputs: y, outputs: {z: client}}]}}`

// pipeline is the graph chain, with a runner for each node and a client on worker a.
type pipeline struct {
	*coretest.Script
	a, b          *remotetest.Worker
	first, second *runner
	client        *coretest.Client
}

func newWorker(s *coretest.Script, name string) (*remotetest.Worker, *graph.Feature) {
	w := remotetest.NewWorker(s, name)
	graphs := core.Add(w.Core, graph.New(w.Core))
	w.Remote.Mailbox = graphs.Mailbox()
	return w, graphs
}

func deploy(s *coretest.Script, graphs *graph.Feature, source string) {
	g, err := spec.Compile("graph.yaml", []byte(source))
	require.NoError(s, err)
	require.NoError(s, graphs.Deploy(g, nil, false))
	s.Settle()
}

// onOneHostAndApart runs a script with workers that share a host, and again with workers that do not.
// It must leave no request and no tensor behind.
func onOneHostAndApart(t *testing.T, script func(p *pipeline)) {
	for name, apart := range map[string]bool{"one host": false, "apart": true} {
		t.Run(name, func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) {
				a, graphs := newWorker(s, "a")
				b, _ := newWorker(s, "b")
				if apart {
					remotetest.Link(s, a, b)
				} else {
					s.Link(a.Worker, b.Worker)
				}
				deploy(s, graphs, chain)
				script(&pipeline{s, a, b, attach(s, a, "first"), attach(s, b, "second"), a.Client("client")})
				s.RequireIdle()
				for _, g := range a.Status().Graphs {
					require.Zero(s, g.Active+g.Queued+g.Handles)
				}
			})
		})
	}
}

// submit sends a request whose input is the numbered pass.
func submit(c *coretest.Client, number int, ttl time.Duration) *coretest.Call {
	input := coretest.Pass("", number, 64)
	input.Table = wire.Table{}
	input.Table.AddName("x")
	input.Table.AddSpec(tensor.U8, []int64{64}, 0)
	input.TTL = wire.Microseconds(ttl)
	input.Enclosed = wire.Append(nil, &wire.Submit{ID: c.LastID + 1, Graph: "g"})
	return c.Start(input)
}

type runner struct {
	*coretest.Client
	s *coretest.Script
}

func attach(s *coretest.Script, w *remotetest.Worker, node string) *runner {
	r := &runner{w.Client("runner"), s}
	require.NoError(s, r.Call(&wire.Attach{Graph: "g", Nodes: []wire.Offer{{Node: node, MaxBatch: 1}}}).Err())
	return r
}

// step answers the runner's one task with tensors of the given sizes.
func (r *runner) step(number int, sizes ...int64) {
	r.s.Helper()
	steps := coretest.Read[*wire.Work](r.Client)
	require.Len(r.s, steps, 1)
	work, outputs := steps[0], coretest.Pass("", number, sizes...)
	result := wire.TaskResult{Counts: []uint32{uint32(len(sizes)) + 1}, Staged: 1}
	outputs.Enclosed = wire.Append(nil, &wire.Complete{ID: work.ID, Number: work.Number, Results: []wire.TaskResult{result}})
	r.Send(outputs)
	for _, parcel := range work.Parcels {
		r.Post(&wire.Release{Delivery: parcel.Delivery.ID})
	}
}

const pulled = 20 << 10 // too large to come with its descriptors

// requireOutput checks that a request is done, with the one tensor of the numbered step.
func (p *pipeline) requireOutput(request *coretest.Call, number int) {
	p.Helper()
	require.NoError(p, request.Done())
	outputs := coretest.Read[*wire.Output](p.client)
	require.Len(p, outputs, 1)
	output := outputs[0].Parcels[0].Delivery
	owner := p.a
	if output.Source != 0 {
		owner = p.b
	}
	_, offset := output.Places.At(0)
	require.Equal(p, coretest.Pattern(number, "a", pulled), owner.Bytes[offset:][:pulled])
	p.client.Post(&wire.Release{Delivery: output.ID})
}

func (p *pipeline) succeeds(number int) {
	p.Helper()
	request := submit(p.client, number, 0)
	p.first.step(number, pulled)
	p.second.step(number, pulled)
	p.requireOutput(request, number)
}

func TestARequestThatIsGivenUpSaysWhereItWasAndSparesTheNext(t *testing.T) {
	for _, how := range []wire.Code{wire.Cancelled, wire.Expired} {
		t.Run(string(how), func(t *testing.T) {
			onOneHostAndApart(t, func(p *pipeline) {
				request := submit(p.client, 1, time.Second)
				if how == wire.Cancelled {
					_ = request.Cancel()
				} else {
					p.Sleep(time.Second)
				}
				p.first.step(1, pulled) // too late
				require.ErrorIs(p, request.Done(), how)
				require.ErrorContains(p, request.Done(), `node "first"`)
				require.Empty(p, coretest.Read[*wire.Work](p.second.Client))
				p.succeeds(2)
			})
		})
	}
}

func TestARequestGoesWithItsClient(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		doomed := p.a.Client("doomed")
		submit(doomed, 1, 0)
		p.first.step(1, pulled)
		doomed.Die()
		p.second.step(1, pulled)
		p.succeeds(2)
	})
}

func TestARequestFailsWithItsRunnerAndTheNextWaitsForAnother(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		p.second.Die()
		require.ErrorContains(p, request.Done(), `on worker "b", client runner`)

		request = submit(p.client, 2, 0)
		require.Equal(p, 1, p.a.Status().Graphs[0].Queued)
		p.second = attach(p.Script, p.b, "second")
		p.first.step(2, pulled)
		p.second.step(2, pulled)
		p.requireOutput(request, 2)
	})
}

func TestARequestFailsWithAWorkerThatHasIt(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		p.b.Kill()
		require.ErrorContains(p, request.Done(), `worker "b" was lost`)
	})
}

func TestADrainTakesTheOutputsOfARequestThatHasBegun(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		request := submit(p.client, 1, 0)
		p.a.Drain()
		p.b.Drain()
		require.ErrorIs(p, submit(p.client, 2, 0).Err(), wire.Unavailable)
		p.first.step(1, pulled)
		_, others := p.b.Unfinished()
		require.Equal(p, 1, others)
		p.second.step(1, pulled)
		p.requireOutput(request, 1)
	})
}

func TestRemovingAGraphFailsItsRequestsAndDetachesItsRunners(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		require.NoError(p, p.b.Client("operator").Call(&wire.Undeploy{Graph: "g"}).Err())
		require.ErrorContains(p, request.Done(), "removed")
		for _, r := range []*runner{p.first, p.second} {
			require.Len(p, coretest.Read[*wire.Detached](r.Client), 1)
			r.Die()
		}
		require.ErrorIs(p, submit(p.client, 2, 0).Err(), wire.NotFound)
	})
}

func TestTheSameTextDeployedTwiceIsOneGraph(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, onA := newWorker(s, "a")
		b, onB := newWorker(s, "b")
		deploy(s, onB, chain)
		second := attach(s, b, "second")
		s.Sleep(time.Second)
		deploy(s, onA, chain) // before b can give it the graph
		s.Link(a.Worker, b.Worker)
		p := &pipeline{s, a, b, attach(s, a, "first"), second, a.Client("client")}
		p.succeeds(1)

		require.NoError(s, b.Client("operator").Call(&wire.Undeploy{Graph: "g"}).Err())
		require.Empty(s, a.Status().Graphs)
	})
}

func TestGraphOutputsCountTowardsAClientsLimit(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, graphs := newWorker(s, "a")
		deploy(s, graphs, `{name: g, inputs: [x], walks: {only: {node: n, inputs: x, outputs: {y: client}}}, placement: {nodes: n, workers: a}}`)
		r, c := attach(s, a, "n"), a.Client("holder")
		c.TakeToTheLimit(func() (deliveries []uint64, _ error) {
			request := submit(c, 1, 0)
			require.NoError(s, request.Err())
			r.step(1, 8, 8, 8, 8, 8)
			for _, output := range coretest.Read[*wire.Output](c) {
				for _, parcel := range output.Parcels {
					deliveries = append(deliveries, parcel.Delivery.ID)
				}
			}
			return deliveries, request.Done()
		})
	})
}
