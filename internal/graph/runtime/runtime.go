// Package runtime runs a graph on one worker: it conducts the requests that its
// clients submit, and runs its own part of every request. It is a state machine
// over tensor ids, with no IO, no clock and no lock. docs/internals/graph-runtime.md
// explains the design.
//
// A Runtime has the entry points and the work lists. Each job is done by the type that has its state:
//   - conductor and Ticket admit this worker's own requests, start their walks and end them;
//   - request, walkState and nodeState are this worker's part of any request, and route its tensors;
//   - Runner, step and task batch the ready nodes for a runner's process, and take its answers;
//   - worker has another worker's roster, and follows its orders where it leads a group.
//
// Invariants:
//   - Every hold of a request belongs to the request's own holder, so removing
//     the request leaves nothing.
//   - A letter names the pass and the iteration that it is for. It takes effect
//     exactly then: an early one waits, and a late one is dropped. So the order
//     in which different workers' letters arrive cannot change a result.
//   - An iteration ends once all the loop's workers have given their verdict
//     on it, so none is more than one iteration ahead.
//   - A speculative task changes nothing. Its result is applied if the request
//     reaches that node in that iteration, and is dropped otherwise.
//   - Only the worker that owns a tensor sends it to another.
//
// Entry points only note what they have unblocked. The caller then calls Advance,
// which does that work in batches and tells the Host.
package runtime

import (
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Host carries a Runtime's effects out. No method may call into the Runtime, or
// keep its arguments. Ids are live during the call.
type Host interface {
	// Post sends a letter to another worker, in order.
	Post(to spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID)
	// Work sends a runner a step, whose parcels are ids.
	Work(r *Runner, w *wire.Work, ids []bookkeeping.ID)
	// Tell sends a runner a Stage or a Forget.
	Tell(r *Runner, f wire.Frame)

	// Output and Turn speak to a request's client. End comes once, and last.
	Output(t *Ticket, result *spec.Result, loops wire.Indices, ids []bookkeeping.ID)
	Turn(t *Ticket, partition, after string)
	End(t *Ticket, account wire.Account, failure wire.Error)

	// Free takes tensors whose last hold has gone, for Tensors.Collect.
	Free([]bookkeeping.Freed)

	// Number gives a request's number, which is above all earlier ones of this worker.
	Number() uint64
	// Blocked says why a runner's outputs wait for the arena, if they do.
	Blocked(r *Runner) string
}

// Runtime is one graph on one worker.
type Runtime struct {
	graph   *spec.Graph
	self    spec.WorkerID
	name    string // this worker's
	host    Host
	tensors *Tensors
	store   *bookkeeping.Store
	holder  bookkeeping.Holder // holds the tensors of letters that no request has taken
	now     time.Time

	workers       []worker
	own           *worker // this worker's entry among them
	rosterChanged bool    // the other workers' copy of this worker's roster is out of date
	requests      map[wire.Handle]*request
	routings      map[string]*routing
	conductor     conductor
	crowding
	lineage    *Lineage
	superseded bool // another worker has retired it

	named    map[string][]*spec.Node
	runners  []*Runner               // by spec.NameID
	lastEnd  []string                // by spec.NameID: how the node's last runner ended
	attached []*Runner               // each runner once
	ready    []fifo.List[*nodeState] // by spec.NodeID
	lastRun  []uint64                // by spec.NodeID: the number of its latest step

	inbox    []mail // letters from this worker to itself
	settled  []*task
	dirty    []*request // requests whose parked letters, outbox or removal may go on
	freed    []bookkeeping.Freed
	counters struct{ steps, speculated, discarded uint64 }

	spareTasks []*task
	spareSteps []*step
	letter     wire.Letter
	work       wire.Work
	ids        []bookkeeping.ID
}

// New returns the runtime of a graph on the worker self, whose generation is given.
func New(g *spec.Graph, self spec.WorkerID, generation uint64, tensors *Tensors, host Host) *Runtime {
	rt := &Runtime{
		graph: g, self: self, name: g.Workers[self].Name, host: host, tensors: tensors, store: tensors.store,
		holder:   tensors.store.NewHolder("graph " + g.Name + ", early letters"),
		workers:  make([]worker, len(g.Workers)),
		requests: make(map[wire.Handle]*request),
		routings: make(map[string]*routing),
		named:    make(map[string][]*spec.Node, len(g.Names)),
		runners:  make([]*Runner, len(g.Names)),
		lastEnd:  make([]string, len(g.Names)),
		ready:    make([]fifo.List[*nodeState], len(g.Nodes)),
		lastRun:  make([]uint64, len(g.Nodes)),
	}
	for id := range rt.workers {
		rt.workers[id] = worker{rt: rt, id: spec.WorkerID(id)}
	}
	rt.own = &rt.workers[self]
	*rt.own = worker{rt: rt, id: self, generation: generation, linked: true, serves: make([]bool, len(g.Names))}
	rt.conductor = conductor{rt: rt, tickets: make(map[wire.Handle]*Ticket)}
	for _, stage := range g.Stages {
		rt.conductor.load = append(rt.conductor.load, make([]int, len(stage.Replicas)))
	}
	for _, n := range g.Nodes {
		rt.named[n.Name] = append(rt.named[n.Name], n)
	}
	new(Lineage).Add(rt)
	return rt
}

// Busy reports whether any request has state here.
func (rt *Runtime) Busy() bool { return len(rt.requests) > 0 }

// SetTime gives the time of the calls that follow.
func (rt *Runtime) SetTime(now time.Time) { rt.now = now }

// Advance does all that the calls since the last one have made possible.
func (rt *Runtime) Advance() {
	for again := true; again; again = len(rt.inbox) > 0 { // building a step can fail a request
		rt.settle()
		for rt.follow() {
			rt.settle()
		}
		if len(rt.freed) > 0 {
			rt.freed = slices.Grow(rt.freed, len(rt.freed)) // for the copies that go with them
			rt.host.Free(rt.freed)
			rt.freed = rt.freed[:0]
		}
		for _, r := range rt.attached {
			r.askToStage()
			r.tellToForget()
			if r.dirty {
				r.dirty = false
				r.schedule()
			}
		}
	}
	rt.announce()
}

// settle empties the work lists. They are lists, and not calls, so that a long
// chain of consequences needs no recursion.
func (rt *Runtime) settle() {
	for rt.conductor.admit() || len(rt.settled)+len(rt.inbox)+len(rt.dirty) > 0 {
		drain(&rt.settled, func(t **task) { (*t).apply() })
		drain(&rt.inbox, func(m *mail) { rt.handle(*m) })
		drain(&rt.dirty, func(r **request) { (*r).advance() })
	}
}

// Close fails every request and frees all that the runtime holds. Its runners
// are told nothing more.
func (rt *Runtime) Close(why wire.Error) {
	rt.lineage.runtimes = without(rt.lineage.runtimes, rt)
	rt.lineage.changed = true
	for _, t := range rt.conductor.tickets {
		t.end(why)
	}
	for t := range rt.conductor.queue.All() {
		t.end(why)
		rt.freed = rt.store.CloseHolder(t.holder, rt.freed)
	}
	for _, r := range rt.requests {
		rt.freed = rt.store.CloseHolder(r.holder, rt.freed)
	}
	rt.host.Free(rt.store.CloseHolder(rt.holder, rt.freed))
}

func (rt *Runtime) release(hold *bookkeeping.Hold) {
	if *hold != 0 {
		rt.freed = rt.store.Release(*hold, rt.freed)
		*hold = 0
	}
}

func (rt *Runtime) releaseAll(holds []bookkeeping.Hold) {
	for i := range holds {
		rt.release(&holds[i])
	}
}

func invalidf(format string, args ...any) wire.Error {
	return wire.Errorf(wire.Invalid, format, args...)
}

func (rt *Runtime) nameOf(h wire.Handle) string {
	return fmt.Sprintf("%s-%04x-%d", rt.graph.Workers[h.Conductor].Name, h.Generation>>48, h.Number)
}

func (rt *Runtime) workerName(w spec.WorkerID) string { return rt.graph.Workers[w].Name }

// drain empties a list that may grow meanwhile.
func drain[T any](list *[]T, do func(*T)) {
	for i := 0; i < len(*list); i++ {
		do(&(*list)[i])
	}
	clear(*list)
	*list = (*list)[:0]
}

// reuse returns n zero elements, in the memory of list if it has enough.
func reuse[T any](list []T, n int) []T {
	list = slices.Grow(list[:0], n)[:n]
	clear(list)
	return list
}

// without removes an element from a list, in place.
func without[T comparable](list []T, element T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == element })
}

// spare takes the last of a list of unused values, or makes one.
func spare[T any](list *[]*T) *T {
	if n := len(*list); n > 0 {
		last := (*list)[n-1]
		*list = (*list)[:n-1]
		return last
	}
	return new(T)
}
