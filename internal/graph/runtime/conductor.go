package runtime

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// conductor queues and admits the requests that this worker's own clients submit.
type conductor struct {
	rt      *Runtime
	queue   fifo.List[*Ticket]
	tickets map[wire.Handle]*Ticket // the admitted requests, until every worker has removed them
	load    [][]int                 // how many of those each replica has, by stage
}

// Ticket is a request, as its conductor sees it.
type Ticket struct {
	// Owner is for the Host's use.
	Owner any
	Name  string
	// Traceparent reaches each of the request's tasks. The Host sets it before the next Advance.
	Traceparent string

	rt     *Runtime // changes when it is handed over
	handle wire.Handle
	since  time.Time
	link   fifo.Node[*Ticket]
	holder bookkeeping.Holder
	inputs map[string]bookkeeping.Hold // until it is admitted; then only the names count
	params []byte
	times  []wire.NodeTime

	routing    *routing
	workers    []spec.WorkerID
	partitions []partition
	items      []uint64 // by stream
	usage      *usage   // that of its request here, which is removed before it ends

	ended    bool            // the client has been told
	removing []spec.WorkerID // the workers that have yet to confirm its removal; nil until its teardown
}

// Submit queues a request, whose inputs are the named live ids.
func (rt *Runtime) Submit(f *wire.Submit, names []string, ids []bookkeeping.ID) (*Ticket, error) {
	g := rt.graph
	partitions, err := partitionsFor(g, f.Steer, names)
	if err != nil {
		return nil, err
	}
	if len(f.Params) > wire.MaxParams {
		return nil, wire.Errorf(wire.TooLarge, "a request's parameters take %d bytes, above the limit of %d",
			len(f.Params), wire.MaxParams)
	}
	c := &rt.conductor
	c.admit()
	if c.queue.Len() >= g.MaxQueued && (c.queue.Len() > 0 || len(c.tickets) >= g.MaxActive || !rt.Ready()) {
		return nil, wire.Errorf(wire.Full,
			"graph %q has %d active requests and %d queued on worker %q, and admits no more: %s",
			g.Name, len(c.tickets), c.queue.Len(), rt.name, c.whyQueued())
	}
	h := wire.Handle{Conductor: uint32(rt.self), Generation: rt.own.generation, Number: rt.host.Number()}
	t := &Ticket{rt: rt, handle: h, Name: rt.nameOf(h), since: rt.now, partitions: partitions}
	t.params = bytes.Clone(f.Params)
	t.inputs = make(map[string]bookkeeping.Hold)
	t.holder = rt.store.NewHolder(rt.holderName(t.Name))
	for i, name := range names {
		t.inputs[name] = rt.store.Hold(t.holder, rt.now, ids[i:i+1])
	}
	if f.Timings {
		t.times = make([]wire.NodeTime, len(g.Names))
	}
	c.queue.Push(&t.link, t)
	return t, nil
}

// partitionsFor returns the partitions of a new request. It refuses an input that is unknown,
// or missing for the file's order of walks.
func partitionsFor(g *spec.Graph, steered, inputs []string) ([]partition, error) {
	partitions := make([]partition, len(g.Partitions))
	for _, name := range steered {
		p := g.Partition(name)
		if p == nil {
			return nil, invalidf("graph %q has no partition %.80q", g.Name, name)
		}
		partitions[p.Index].steered = true
	}
	for _, name := range inputs {
		if !slices.Contains(g.Inputs, name) {
			return nil, invalidf("graph %q has no input %.80q; it has [%s]", g.Name, name, strings.Join(g.Inputs, ", "))
		}
	}
	for _, p := range g.Partitions {
		for i, walk := range p.Order {
			for _, in := range walk.Inputs {
				given := spec.AnyPersists(p.Order[:i], in.Name) || slices.Contains(inputs, in.Name)
				if !given && !partitions[p.Index].steered {
					return nil, invalidf("the request has no input %q, which walk %q of graph %q needs",
						in.Name, walk.Name, g.Name)
				}
			}
		}
	}
	return partitions, nil
}

// admit starts as many queued requests as may run, and reports whether there was one.
func (c *conductor) admit() (admitted bool) {
	for c.queue.Len() > 0 && len(c.tickets) < c.rt.graph.MaxActive {
		replicas := c.choose()
		t := c.queue.Front().Value
		switch {
		case replicas != nil:
			t.link.Remove()
			t.begin(replicas)
		case c.rt.own.draining:
			c.rt.Cancel(t, wire.Errorf(wire.Unavailable, "worker %q is draining, and cannot admit the request: %s",
				c.rt.name, c.whyQueued()))
		case c.rt.Retired():
			c.rt.Cancel(t, wire.Errorf(wire.Closed,
				"graph %q was replaced by none that takes the request on worker %q, and cannot admit it: %s",
				c.rt.graph.Name, c.rt.name, c.whyQueued()))
		default:
			return admitted
		}
		admitted = true
	}
	return admitted
}

// choose picks the least loaded replica of each stage, or returns nil if one has none that is whole.
func (c *conductor) choose() []uint64 {
	replicas := make([]uint64, len(c.rt.graph.Stages))
	var chosen []spec.WorkerID
	for i, stage := range c.rt.graph.Stages {
		best := -1
		unavailable := func(w spec.WorkerID) bool { return c.rt.workers[w].whyUnavailable(stage) != "" }
		for j, group := range stage.Replicas {
			better := best < 0 || c.load[i][j] < c.load[i][best]
			whole := !slices.ContainsFunc(group, unavailable)
			if better && whole && c.allLinked(group, group) && c.allLinked(group, chosen) {
				best = j
			}
		}
		if best < 0 {
			return nil
		}
		replicas[i] = uint64(best)
		chosen = union(chosen, stage.Replicas[best])
	}
	return replicas
}

// whyUnavailable says why a worker cannot take a stage's requests, if it cannot.
func (w *worker) whyUnavailable(stage *spec.Stage) string {
	name := w.rt.workerName(w.id)
	if w.serves == nil {
		return fmt.Sprintf("worker %q is not running", name)
	}
	if w.draining && w.id != w.rt.self {
		return fmt.Sprintf("worker %q is draining", name)
	}
	var names []string
	for _, node := range stage.Names {
		if !w.serves[node] {
			names = append(names, `"`+w.rt.graph.Names[node]+`"`)
		}
	}
	if names == nil {
		return ""
	}
	return fmt.Sprintf("node %s has no runner on worker %q", strings.Join(names, ", "), name)
}

// begin admits the request to the chosen replicas, and starts each of its partitions.
func (t *Ticket) begin(replicas []uint64) {
	admit := wire.Letter{Kind: wire.LetterAdmit, Request: t.handle, Numbers: replicas, Body: t.params}
	admit.Flag = t.times != nil
	admit.Traceparent = t.Traceparent
	r := t.rt.addRequest(&admit, t.holder)
	t.rt.conductor.tickets[t.handle] = t
	t.rt.own.admitted = t.handle.Number
	r.ticket = t
	t.usage = &r.usage
	t.routing, t.params = r.routing, nil
	t.items = make([]uint64, len(t.rt.graph.Streams))
	t.workers = union(slices.Clone(r.routing.workers), r.conductor)
	for _, w := range t.workers {
		if w != t.rt.self {
			t.rt.post(w, &admit)
		}
	}
	for name, hold := range t.inputs {
		r.persist(signal{-1, name}, persisted{hold, r.conductor, t.rt.graph.AxisOf(name)})
		t.rt.release(&hold)
	}
	for stage, replica := range replicas {
		t.rt.conductor.load[stage][replica]++
	}
	for _, p := range t.rt.graph.Partitions {
		t.partitions[p.Index].owners = make(map[string][]spec.WorkerID)
		t.nextWalk(p)
	}
}

// Cancel fails a request, unless it has ended.
func (rt *Runtime) Cancel(t *Ticket, why wire.Error) {
	t.end(why)
	if t.link.Listed() {
		t.link.Remove()
		rt.freed = rt.store.CloseHolder(t.holder, rt.freed)
	} else if t.routing != nil {
		t.tearDown()
	}
}

func (t *Ticket) end(failure wire.Error) {
	if t.ended {
		return
	}
	t.ended = true
	var account wire.Account
	if t.usage != nil {
		account.Usage = t.usage.describe(t.rt.graph)
	}
	for name, time := range t.times {
		time.Node = t.rt.graph.Names[name]
		if time.Steps > 0 && failure.Code == "" {
			account.Nodes = append(account.Nodes, time)
		}
	}
	t.rt.host.End(t, account, failure)
}

// tearDown has every worker remove a request. Each lets its steps in flight end
// first, and an owner's bytes stay until every reader has let go of them.
func (t *Ticket) tearDown() {
	if t.removing == nil {
		t.removing = slices.Clone(t.workers)
		t.rt.postAll(t.removing, &wire.Letter{Kind: wire.LetterRemove, Request: t.handle})
	}
}

// workerLost fails the request, and has its other workers remove it.
func (t *Ticket) workerLost(w spec.WorkerID, why wire.Error) {
	if t.removing == nil {
		t.end(why)
		t.removing = slices.Clone(t.workers)
	}
	t.confirmRemoval(w)
	t.rt.postAll(t.removing, &wire.Letter{Kind: wire.LetterRemove, Request: t.handle, Flag: true})
}

func (t *Ticket) confirmRemoval(w spec.WorkerID) {
	found := slices.Contains(t.removing, w)
	t.removing = without(t.removing, w)
	if found && len(t.removing) == 0 {
		t.end(wire.Error{})
		delete(t.rt.conductor.tickets, t.handle)
		for stage, replica := range t.routing.replicas {
			t.rt.conductor.load[stage][replica]--
		}
	}
}

// handleReport takes a worker's letter that its part of the request is done, has failed or is removed.
func (t *Ticket) handleReport(from spec.WorkerID, l *wire.Letter) {
	switch own := t.rt.requests[t.handle]; {
	case l.Kind == wire.LetterRemoved:
		for figures := range slices.Chunk(l.Numbers, 5) {
			if len(figures) == 5 && figures[0] < uint64(len(t.times)) {
				time := &t.times[figures[0]]
				time.Steps += figures[1]
				time.Queue += figures[2]
				time.Compute += figures[3]
				time.Transfer += figures[4]
			}
		}
		t.confirmRemoval(from)
	case t.removing != nil:
	case l.Kind == wire.LetterFail:
		t.rt.Cancel(t, l.Error)
	case own != nil && own.failed:
		// This worker's own letter of failure is still in its inbox, and the request must not end well before that.
	default:
		t.fragmentDone(from, l)
	}
}
