package runtime

import (
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// walkState is this worker's fragment of the walk that a partition is in.
type walkState struct {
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
	ws     *walkState
	node   *spec.Node
	link   fifo.Node[*nodeState] // in its ready queue, or among its runner's deferred
	since  time.Time             // when it became ready
	done   bool                  // in this iteration
	putOff bool                  // by its runner, since then
	task   *task                 // that runs it in this iteration
	ahead  *task                 // that was built before its inputs were there
}

// slotState has the value for this iteration, and on a back edge, that for the next.
type slotState [2]bookkeeping.Hold

const current, upcoming = 0, 1

func (rt *Runtime) start(r *request, ws *walkState, l *wire.Letter) {
	walk := rt.graph.Walks[l.Walk]
	if ws.active || l.Pass <= ws.pass || r.routing.loops[walk.Index][0].members == 0 {
		rt.fail(r, wire.Errorf(wire.Internal, "walk %q was started out of turn", walk.Name))
		return
	}
	*ws = walkState{
		request: r, walk: walk, pass: l.Pass, active: true, routes: r.routing.loops[walk.Index],
		nodes: reuse(ws.nodes, len(walk.Nodes)), slots: reuse(ws.slots, len(walk.Slots)),
		loops: reuse(ws.loops, len(walk.Loops)), caches: reuse(ws.caches, walk.Caches),
	}
	for i, n := range walk.Nodes {
		ws.nodes[i].ws, ws.nodes[i].node = ws, n
		if why, lost := r.lost[n.NameID]; lost && r.routing.runs(n) {
			rt.fail(r, why)
		}
	}
	for i, s := range walk.Feeds {
		r.streams[s.Index].sent = l.Numbers[i]
	}
	rt.beginIteration(ws, walk.Loops[0])
	rt.touch(r)
}

// ingest fills a slot, and takes the hold.
func (rt *Runtime) ingest(ws *walkState, slot *spec.Slot, when timing, hold *bookkeeping.Hold) {
	place := &ws.slots[slot.Index][current]
	if when == next {
		place = &ws.slots[slot.Index][upcoming]
	}
	if *place == 0 {
		*place, *hold = *hold, 0
		rt.consider(&ws.nodes[slot.Node.Index])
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

// lacks returns an input that keeps a node from running, or nil. A stream comes
// last, since its chunk waits for all the others.
func (ns *nodeState) lacks() (lacking *spec.Input) {
	loops := ns.ws.indices(ns.node.Loop)
	for _, in := range ns.node.Inputs {
		if in.Stream != nil {
			s := &ns.ws.request.streams[in.Stream.Index]
			if _, ok := s.peek(in.Stream, s.cursor); !ok {
				lacking = in
			}
		} else if ns.ws.slots[slotFor(in, &loops).Index][current] == 0 {
			return in
		}
	}
	return lacking
}

// consider queues a node that has become ready, or gives it the task that was built ahead for it.
func (rt *Runtime) consider(ns *nodeState) {
	r, runner := ns.ws.request, rt.runners[ns.node.NameID]
	rank := r.routing.rankIn(ns.node)
	if runner != nil && ns.node.Speculates {
		runner.dirty = true
	}
	if rank < 0 || r.broken || ns.done || ns.task != nil || ns.link.Listed() || ns.lacks() != nil {
		return
	}
	if ns.since.IsZero() {
		ns.since = rt.now
	}
	if t := ns.ahead; t != nil && t.loops == ns.ws.indices(ns.node.Loop) {
		ns.task, ns.ahead = t, nil
		if t.settled {
			rt.settled = append(rt.settled, t)
		}
	} else if rank == 0 && !r.doomed {
		rt.ready[ns.node.ID].Push(&ns.link, ns)
		if runner != nil {
			runner.noteReady(ns.node)
		}
	}
}

// completeNode consumes a node's inputs, routes its outputs, and goes on with its loop.
func (rt *Runtime) completeNode(ns *nodeState, t *task) {
	ws, n := ns.ws, ns.node
	ns.done, ns.putOff, ns.since = true, false, time.Time{}
	streams, dry := 0, 0
	for _, in := range n.Inputs {
		if in.Stream == nil {
			if slot := slotFor(in, &t.loops); !slot.Held {
				rt.release(&ws.slots[slot.Index][current])
			}
		} else if s := &ws.request.streams[in.Stream.Index]; rt.consume(s, in.Stream) {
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
		rt.stop(ws, n, loop)
	}
	for i, out := range n.Outputs {
		if t.outputs[i] != 0 {
			rt.emit(ws, out, n.Loop, &t.outputs[i])
		} else if reader := ws.awaiter(out); reader != "" {
			rt.fail(ws.request, wire.Errorf(wire.Rejected, "node %q gave no output %q, which %s needs", n.Name, out.Name, reader))
			return
		}
	}
	rt.memberDone(ws, n.Loop)
}

// awaiter names what would wait for ever if a node left an output out.
func (ws *walkState) awaiter(out *spec.Output) string {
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

// report tells the conductor that this worker's fragment has finished. It goes
// behind the fragment's results.
func (rt *Runtime) report(ws *walkState) {
	r := ws.request
	ws.active = false
	rt.touch(r)
	for i := range ws.nodes {
		rt.discardAhead(&ws.nodes[i])
	}
	done := wire.Letter{Kind: wire.LetterDone, Request: r.handle, Walk: uint32(ws.walk.Index), Pass: ws.pass}
	for _, s := range ws.walk.Feeds {
		done.Numbers = append(done.Numbers, r.streams[s.Index].sent)
	}
	for _, s := range ws.walk.Drives {
		done.Flag = done.Flag || r.routing.ranks[s.Stage.Index] >= 0 && !r.streams[s.Index].flushed
	}
	rt.send(r, mail{Letter: done, peer: r.conductor[0]})
}
