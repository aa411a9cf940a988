package runtime

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const shownRequests = 16

// RemoteRequests counts the requests that have state here, and that another worker conducts.
func (rt *Runtime) RemoteRequests() (count int) {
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
		Name: rt.graph.Name, Ready: rt.Ready(), Requests: []wire.RequestStatus{},
		Active: len(rt.conductor.tickets), Queued: rt.conductor.queue.Len(), Handles: len(rt.requests),
		Steps: rt.counters.steps, Speculated: rt.counters.speculated, Discarded: rt.counters.discarded,
	}
	s.Missing, s.Linking = rt.Missing()
	for i, w := range rt.graph.Workers {
		s.Workers = append(s.Workers, w.Name)
		s.ParkedPlans += len(rt.workers[i].early) + len(rt.workers[i].orders)
	}
	show := func(name string, since time.Time, waiting []string, used wire.Usage) {
		age := rt.now.Sub(since).Seconds()
		s.Requests = append(s.Requests, wire.RequestStatus{ID: name, AgeSeconds: age, Waiting: waiting, Usage: used})
	}
	oldest := slices.SortedFunc(maps.Values(rt.requests), func(a, b *request) int {
		return cmp.Or(a.since.Compare(b.since), cmp.Compare(a.handle.Number, b.handle.Number))
	})
	for i, r := range oldest {
		s.ParkedPlans += len(r.outbox) + len(r.parked)
		if i < shownRequests {
			show(r.name, r.since, r.explain(), r.describe(rt.graph))
		}
	}
	for link := rt.conductor.queue.Front(); link != nil && len(s.Requests) < 2*shownRequests; link = link.Next() {
		show(link.Value.Name, link.Value.since, rt.Explain(link.Value), wire.Usage{})
	}
	return s
}

// Ready reports whether every node has a replica that can take a request.
func (rt *Runtime) Ready() bool { return rt.conductor.choose() != nil }

// Missing names the workers, runners and links that are absent, and reports whether any is a worker or a link.
func (rt *Runtime) Missing() (missing []string, linking bool) {
	missing = []string{}
	for _, stage := range rt.graph.Stages {
		for _, w := range slices.Concat(stage.Replicas...) {
			linking = linking || rt.workers[w].serves == nil
			if why := rt.workers[w].whyUnavailable(stage); why != "" && !slices.Contains(missing, why) {
				missing = append(missing, why)
			}
		}
	}
	if len(missing) == 0 && !rt.Ready() {
		return []string{"some of the workers have no link to each other"}, true
	}
	return missing, linking
}

// whyQueued says why queued requests are not admitted.
func (c *conductor) whyQueued() string {
	if c.choose() == nil {
		missing, _ := c.rt.Missing()
		return strings.Join(missing, "; ")
	}
	return fmt.Sprintf("%d requests are active, which is the limit", len(c.tickets))
}

// Explain says what a request waits for, as far as its conductor knows.
func (rt *Runtime) Explain(t *Ticket) []string {
	if r := rt.requests[t.handle]; r != nil {
		return r.explain()
	}
	return []string{"it is not admitted: " + rt.conductor.whyQueued()}
}

func (r *request) explain() []string {
	waits := []string{}
	say := func(format string, args ...any) { waits = append(waits, fmt.Sprintf(format, args...)) }
	if r.removing {
		say("it is being removed, after %d tasks in flight and the word of %d leaders", r.inFlight, len(r.leaders))
		return waits
	}
	for i := range r.walks {
		if ws := &r.walks[i]; ws.active {
			ws.explain(say)
		}
	}
	if r.rt.crowded {
		say("the arena of worker %q is crowded, so earlier requests go first", r.rt.name)
	}
	if len(r.outbox) > 0 {
		say("output %q waits for its runner to stage it", r.outbox[0].signal)
	}
	if t := r.rt.conductor.tickets[r.handle]; t != nil {
		for i, ps := range t.partitions {
			if ps.asked {
				say("partition %q waits for the client to choose a walk", r.rt.graph.Partitions[i].Name)
			}
			for _, w := range ps.running {
				if w != r.rt.self {
					say("walk %q is running on worker %q", ps.walk.Name, r.rt.workerName(w))
				}
			}
		}
	}
	return waits
}

func (ws *walkState) explain(say func(string, ...any)) {
	for i := range ws.nodes {
		if ns := &ws.nodes[i]; !ns.done && ws.request.routing.runs(ns.node) {
			where := fmt.Sprintf("node %q of walk %q", ns.node.Name, ws.walk.Name)
			if loops := ws.indices(ns.node.Loop); loops.Depth > 0 {
				where += fmt.Sprint(", in iteration ", loops.List(), ",")
			}
			say("%s %s", where, ns.explain())
		}
	}
	for _, loop := range ws.walk.Loops[1:] {
		ls, ro := &ws.loops[loop.Index], &ws.routes[loop.Index]
		if ro.members > 0 && ls.pending == 0 && !ls.ended {
			others := len(ro.workers) - 1 - ls.verdicts
			say("loop %q waits for %d other workers to finish iteration %d", loop.Name, others, ls.index)
		}
	}
}

func (ns *nodeState) explain() string {
	r, runner := ns.ws.request, ns.ws.rt.runners[ns.node.NameID]
	switch in := ns.missingInput(); {
	case ns.task != nil && runner != nil && ns.ws.rt.host.Blocked(runner) != "":
		return "cannot stage its outputs: " + ns.ws.rt.host.Blocked(runner)
	case ns.task != nil:
		return "is running"
	case in != nil && in.Stream != nil:
		s := &r.streams[in.Stream.Index]
		return fmt.Sprintf("lacks input %q: its stream has %d of the %d items of a chunk",
			in.Name, len(s.items), s.cut(in.Stream).Take)
	case in != nil:
		loops := ns.ws.indices(ns.node.Loop)
		if from := slotFor(in, loops).From; from != nil {
			return fmt.Sprintf("lacks input %q, from node %q", in.Name, from.Node.Name)
		}
		return fmt.Sprintf("lacks input %q, from the request or an earlier walk", in.Name)
	case runner == nil:
		return "has no runner"
	case r.routing.rankIn(ns.node) > 0:
		return fmt.Sprintf("waits for its leader, worker %q", ns.ws.rt.workerName(r.routing.groupOf(ns.node)[0]))
	case ns.ws.rt.crowded && !r.begun:
		return fmt.Sprintf("is held back until earlier requests leave room in the arena of worker %q", ns.ws.rt.name)
	case ns.deferred:
		return "was put off by its runner with \"not yet\""
	}
	return "is ready, and waits for its runner's next step"
}

// describe names the signal of a letter that has tensors.
func describe(g *spec.Graph, l *wire.Letter) string {
	switch l.Kind {
	case wire.LetterItems:
		return fmt.Sprintf("stream %q", g.Streams[l.Index].Name)
	case wire.LetterResult:
		return fmt.Sprintf("output %q", g.Results[l.Index].Name)
	}
	slot := g.Walks[l.Walk].Slots[l.Index]
	return fmt.Sprintf("input %q of node %q", slot.Input.Name, slot.Node.Name)
}
