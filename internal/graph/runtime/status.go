package runtime

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const shownRequests = 16

// Guests counts the requests that have state here, and that another worker conducts.
func (rt *Runtime) Guests() (count int) {
	for h := range rt.requests {
		if h.Conductor != uint32(rt.self) {
			count++
		}
	}
	return count
}

// Status describes the graph, and says what its oldest requests wait for.
func (rt *Runtime) Status() wire.GraphStatus {
	s := wire.GraphStatus{
		Name: rt.graph.Name, Ready: rt.Ready(), Missing: rt.Missing(), Requests: []wire.RequestStatus{},
		Active: len(rt.tickets), Queued: rt.queue.Len(), Handles: len(rt.requests),
		Steps: rt.counters.steps, Speculated: rt.counters.speculated, Discarded: rt.counters.discarded,
	}
	for i, w := range rt.graph.Workers {
		s.Workers = append(s.Workers, w.Name)
		s.ParkedPlans += len(rt.workers[i].early) + len(rt.workers[i].orders)
	}
	oldest := slices.SortedFunc(maps.Values(rt.requests), func(a, b *request) int {
		return cmp.Or(a.since.Compare(b.since), cmp.Compare(a.handle.Number, b.handle.Number))
	})
	for i, r := range oldest {
		s.ParkedPlans += len(r.outbox) + len(r.parked)
		if i < shownRequests {
			s.Requests = append(s.Requests, wire.RequestStatus{ID: r.name, AgeSeconds: rt.now.Sub(r.since).Seconds(), Waiting: rt.explain(r)})
		}
	}
	for link := rt.queue.Front(); link != nil && len(s.Requests) < 2*shownRequests; link = link.Next() {
		t := link.Value
		s.Requests = append(s.Requests, wire.RequestStatus{ID: t.Name, AgeSeconds: rt.now.Sub(t.since).Seconds(), Waiting: rt.Explain(t)})
	}
	return s
}

// Ready reports whether every node has a replica that can take a request.
func (rt *Runtime) Ready() bool { return rt.choose() != nil }

// Missing names the workers, runners and links that are not there.
func (rt *Runtime) Missing() []string {
	missing := []string{}
	for _, stage := range rt.graph.Stages {
		for _, w := range slices.Concat(stage.Replicas...) {
			if why := rt.absence(stage, w); why != "" && !slices.Contains(missing, why) {
				missing = append(missing, why)
			}
		}
	}
	if len(missing) == 0 && rt.choose() == nil {
		missing = append(missing, "some of the workers have no link to each other")
	}
	return missing
}

// gate says why queued requests are not admitted.
func (rt *Runtime) gate() string {
	if rt.choose() == nil {
		return strings.Join(rt.Missing(), "; ")
	}
	return fmt.Sprintf("%d requests are active, which is the limit", len(rt.tickets))
}

// Explain says what a request waits for, as far as its conductor knows.
func (rt *Runtime) Explain(t *Ticket) []string {
	if r := rt.requests[t.handle]; r != nil {
		return rt.explain(r)
	}
	return []string{"it is not admitted: " + rt.gate()}
}

func (rt *Runtime) explain(r *request) []string {
	waits := []string{}
	say := func(format string, args ...any) { waits = append(waits, fmt.Sprintf(format, args...)) }
	if r.doomed {
		say("it is being removed, after %d tasks in flight and the word of %d leaders", r.inFlight, len(r.leaders))
		return waits
	}
	for i := range r.walks {
		if ws := &r.walks[i]; ws.active {
			rt.explainWalk(ws, say)
		}
	}
	if rt.crowded {
		say("the arena of worker %q is crowded, so earlier requests go first", rt.workerName(rt.self))
	}
	if len(r.outbox) > 0 {
		say("output %q waits for its runner to stage it", r.outbox[0].signal)
	}
	if t := rt.tickets[r.handle]; t != nil {
		for i, ps := range t.partitions {
			if ps.asked {
				say("partition %q waits for the client to choose a walk", rt.graph.Partitions[i].Name)
			}
			for _, w := range ps.running {
				if w != rt.self {
					say("walk %q is running on worker %q", ps.walk.Name, rt.workerName(w))
				}
			}
		}
	}
	return waits
}

func (rt *Runtime) explainWalk(ws *walkState, say func(string, ...any)) {
	for i := range ws.nodes {
		if ns := &ws.nodes[i]; !ns.done && ws.request.routing.runs(ns.node) {
			where := fmt.Sprintf("node %q of walk %q", ns.node.Name, ws.walk.Name)
			if loops := ws.indices(ns.node.Loop); loops.Depth > 0 {
				where += fmt.Sprint(", in iteration ", loops.List(), ",")
			}
			say("%s %s", where, rt.explainNode(ns))
		}
	}
	for _, loop := range ws.walk.Loops[1:] {
		if ls, ro := &ws.loops[loop.Index], &ws.routes[loop.Index]; ro.members > 0 && ls.pending == 0 && !ls.ended {
			say("loop %q waits for %d other workers to finish iteration %d", loop.Name, len(ro.workers)-1-ls.heard, ls.index)
		}
	}
}

func (rt *Runtime) explainNode(ns *nodeState) string {
	r, runner := ns.ws.request, rt.runners[ns.node.NameID]
	switch in := ns.lacks(); {
	case ns.task != nil && runner != nil && rt.host.Blocked(runner) != "":
		return "cannot stage its outputs: " + rt.host.Blocked(runner)
	case ns.task != nil:
		return "is running"
	case in != nil && in.Stream != nil:
		s := &r.streams[in.Stream.Index]
		return fmt.Sprintf("lacks input %q: its stream has %d of the %d items of a chunk", in.Name, len(s.items), s.cut(in.Stream).Take)
	case in != nil:
		loops := ns.ws.indices(ns.node.Loop)
		if from := slotFor(in, &loops).From; from != nil {
			return fmt.Sprintf("lacks input %q, from node %q", in.Name, from.Node.Name)
		}
		return fmt.Sprintf("lacks input %q, from the request or an earlier walk", in.Name)
	case runner == nil:
		return "has no runner"
	case r.routing.rankIn(ns.node) > 0:
		return fmt.Sprintf("waits for its leader, worker %q", rt.workerName(r.routing.groupOf(ns.node)[0]))
	case rt.crowded && !r.begun:
		return fmt.Sprintf("is held back until earlier requests leave room in the arena of worker %q", rt.workerName(rt.self))
	case ns.putOff:
		return "was put off by its runner with \"not yet\""
	}
	return "is ready, and waits for its runner's next step"
}

// describe names the signal of a letter that has tensors.
func (rt *Runtime) describe(l *wire.Letter) string {
	switch l.Kind {
	case wire.LetterItems:
		return fmt.Sprintf("stream %q", rt.graph.Streams[l.Index].Name)
	case wire.LetterResult:
		return fmt.Sprintf("output %q", rt.graph.Results[l.Index].Name)
	}
	slot := rt.graph.Walks[l.Walk].Slots[l.Index]
	return fmt.Sprintf("input %q of node %q", slot.Input.Name, slot.Node.Name)
}
