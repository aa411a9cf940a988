package runtime

import (
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// walkState is this worker's fragment of the walk that a partition is in.
type walkState struct {
	rt      *Runtime
	request *request
	walk    *spec.Walk
	pass    uint32 // counts the partition's walks, from 1
	active  bool

	nodes  []nodeState
	slots  []slotState
	loops  []loopState
	routes []loopRouting
	caches [][]bookkeeping.Hold // of the loops' outputs: a hold for each iteration kept
}

type nodeState struct {
	ws       *walkState
	node     *spec.Node
	link     fifo.Node[*nodeState] // in its ready queue, or among its runner's deferred
	since    time.Time             // when it became ready, if its request is timed
	done     bool                  // in this iteration
	deferred bool                  // its runner has answered "not yet" since then
	task     *task                 // the task that runs it in this iteration
	ahead    *task                 // a speculative task, built before its inputs were there
}

// slotState has the value for this iteration, and on a back edge, that for the next.
type slotState [2]bookkeeping.Hold

const current, upcoming = 0, 1

func (r *request) startWalk(ws *walkState, l *wire.Letter) {
	walk := r.rt.graph.Walks[l.Walk]
	if ws.active || l.Pass <= ws.pass || r.routing.loops[walk.Index][0].members == 0 {
		r.failf(wire.Internal, "walk %q was started out of turn", walk.Name)
		return
	}
	*ws = walkState{
		rt: r.rt, request: r, walk: walk, pass: l.Pass, active: true, routes: r.routing.loops[walk.Index],
		nodes: reuse(ws.nodes, len(walk.Nodes)), slots: reuse(ws.slots, len(walk.Slots)),
		loops: reuse(ws.loops, len(walk.Loops)), caches: reuse(ws.caches, walk.Caches),
	}
	for i, n := range walk.Nodes {
		ws.nodes[i].ws, ws.nodes[i].node = ws, n
		if why, lost := r.lost[n.NameID]; lost && r.routing.runs(n) {
			r.fail(why)
		}
	}
	for i, s := range walk.Feeds {
		r.streams[s.Index].sent = l.Numbers[i]
	}
	ws.beginIteration(walk.Loops[0])
	r.markDirty()
}

// letter returns a letter about the walk's current pass.
func (ws *walkState) letter(kind wire.LetterKind, index int) wire.Letter {
	walk := uint32(ws.walk.Index)
	return wire.Letter{Kind: kind, Request: ws.request.handle, Walk: walk, Pass: ws.pass, Index: uint32(index)}
}

// ingest fills a slot, and takes the hold.
func (ws *walkState) ingest(slot *spec.Slot, when timing, hold *bookkeeping.Hold) {
	place := &ws.slots[slot.Index][current]
	if when == next {
		place = &ws.slots[slot.Index][upcoming]
	}
	if *place == 0 {
		*place, *hold = *hold, 0
		ws.nodes[slot.Node.Index].checkReady()
	}
}

// slotFor returns the slot that feeds an input in the given iteration.
func slotFor(in *spec.Input, loops *wire.Indices) *spec.Slot {
	for _, slot := range in.Slots {
		if !slot.Back || loops.At[len(slot.Loop.Chain)-1] > 0 {
			return slot
		}
	}
	panic("graph: an input has no first value")
}

// missingInput returns an input that keeps a node from running, or nil. A stream comes
// last, since its chunk waits for all the others.
func (ns *nodeState) missingInput() (missing *spec.Input) {
	loops := ns.ws.indices(ns.node.Loop)
	for _, in := range ns.node.Inputs {
		if in.Stream != nil {
			s := &ns.ws.request.streams[in.Stream.Index]
			if _, ok := s.peek(in.Stream, s.cursor); !ok {
				missing = in
			}
		} else if ns.ws.slots[slotFor(in, loops).Index][current] == 0 {
			return in
		}
	}
	return missing
}

// checkReady queues a node that has become ready, or gives it the task that was built ahead for it.
func (ns *nodeState) checkReady() {
	if ns.node.Speculates && ns.runner() != nil {
		ns.runner().dirty = true
	}
	if ns.done || ns.task != nil || ns.link.Listed() {
		return
	}
	r := ns.ws.request
	rank := r.routing.rankIn(ns.node)
	if rank < 0 || r.failed || ns.missingInput() != nil {
		return
	}
	if r.times != nil && ns.since.IsZero() {
		ns.since = ns.ws.rt.now
	}
	if t := ns.ahead; t != nil && t.loops == *ns.ws.indices(ns.node.Loop) {
		ns.task, ns.ahead = t, nil
		if t.settled {
			ns.ws.rt.settled = append(ns.ws.rt.settled, t)
		}
	} else if rank == 0 && !r.removing {
		ns.enqueue()
	}
}

func (ns *nodeState) enqueue() {
	queue := &ns.ws.rt.ready[ns.node.ID]
	queue.Push(&ns.link, ns)
	if runner := ns.runner(); runner != nil {
		runner.dirty = true
		if queue.Len() == 1 { // else the runner has listed the node already
			runner.noteReady(ns.node)
		}
	}
}

// runner returns the runner that serves the node on this worker, or nil.
func (ns *nodeState) runner() *Runner { return ns.ws.rt.runners[ns.node.NameID] }

// complete consumes a node's inputs, routes its outputs, and goes on with its loop.
func (ns *nodeState) complete(t *task) {
	ws, n := ns.ws, ns.node
	ns.done, ns.deferred, ns.since = true, false, time.Time{}
	for _, place := range t.consumes {
		ws.rt.release(place)
	}
	streams, dry := 0, 0
	for _, in := range n.Inputs {
		if in.Stream == nil {
			continue
		}
		if s := &ws.request.streams[in.Stream.Index]; ws.request.consume(s, in.Stream) {
			streams, dry = streams+1, dry+1
		} else if !in.Stream.Endless {
			streams++
		}
	}
	if streams > 0 && dry == streams {
		for _, loop := range n.Loop.Chain {
			ws.loops[loop.Index].stop = true
		}
	}
	for _, loop := range t.stops {
		ws.stopLoop(n, loop)
	}
	if t.attached != nil {
		ws.request.attach(t.attached)
	}
	for i, out := range n.Outputs {
		ws.request.countTokens(out, t.outputs[i].tokens)
	}
	for i, out := range n.Outputs {
		if t.outputs[i].hold != 0 {
			ws.emit(out, n.Loop, &t.outputs[i].hold)
		} else if reader := ws.requiredBy(out); reader != "" {
			ws.request.failf(wire.Rejected, "node %q gave no output %q, which %s needs", n.Name, out.Name, reader)
			return
		}
	}
	ws.memberDone(n.Loop)
}

// requiredBy names what would wait for ever if a node left an output out.
func (ws *walkState) requiredBy(out *spec.Output) string {
	for _, slot := range out.Slots {
		if !slot.Back || !ws.ending(slot.Loop) {
			return `node "` + slot.Node.Name + `"`
		}
	}
	if len(out.Persists) > 0 {
		return "a later walk"
	}
	return ""
}

// reportDone tells the conductor that this worker's fragment has finished. It goes
// behind the fragment's results.
func (ws *walkState) reportDone() {
	r := ws.request
	ws.active = false
	r.markDirty()
	for i := range ws.nodes {
		ws.nodes[i].discardAhead()
	}
	done := ws.letter(wire.LetterDone, 0)
	for _, s := range ws.walk.Feeds {
		done.Numbers = append(done.Numbers, r.streams[s.Index].sent)
	}
	for _, s := range ws.walk.Drives {
		done.Flag = done.Flag || r.routing.ranks[s.Stage.Index] >= 0 && !r.streams[s.Index].flushed
	}
	r.send(mail{Letter: done, peer: r.conductor[0]})
}
