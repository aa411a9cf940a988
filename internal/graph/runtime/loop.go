package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// loopState is how far a loop has come on this worker.
type loopState struct {
	indices wire.Indices  // of its current iteration; the last is its own
	outside *wire.Indices // where a node outside it has stopped it
	progress
}

// progress is how far an iteration has come.
type progress struct {
	pending  int // members on this worker that have yet to complete
	verdicts int // verdicts of other workers
	ended    bool

	stop, peerStop bool
}

// index returns the number of the current iteration. The walk itself has none.
func (ls *loopState) index() uint32 { return ls.indices.At[ls.indices.Depth-1] }

// beginIteration begins the iteration that a loop's indices name, and the first of its inner loops.
func (ws *walkState) beginIteration(loop *spec.Loop) {
	ls := &ws.loops[loop.Index]
	ls.progress = progress{pending: ws.routes[loop.Index].members}
	for _, inner := range loop.Loops {
		first := ws.indices(inner)
		*first = ls.indices
		first.Depth++
		ws.beginIteration(inner)
	}
	for _, n := range loop.Nodes {
		ws.nodes[n.Index].done = false
		ws.nodes[n.Index].checkReady()
	}
}

func (ws *walkState) indices(loop *spec.Loop) *wire.Indices { return &ws.loops[loop.Index].indices }

// ending reports whether this iteration is known to be a loop's last.
func (ws *walkState) ending(loop *spec.Loop) bool {
	ls := &ws.loops[loop.Index]
	return ls.stop || ls.peerStop || ls.index()+1 >= loop.Max
}

// stopLoop stops a loop after its current iteration. Its other workers learn of that
// from the verdict, or if the node is outside it, from a letter.
func (ws *walkState) stopLoop(by *spec.Node, loop *spec.Loop) {
	if by.Loop.Within(loop) {
		ws.loops[loop.Index].stop = true
		return
	}
	around := loop.Parent
	for !by.Loop.Within(around) {
		around = around.Parent
	}
	l := ws.letter(wire.LetterStop, loop.Index)
	l.Loops = *ws.indices(around)
	for _, w := range ws.routes[loop.Index].workers {
		if w == ws.rt.self {
			ws.stopFromOutside(loop, l.Loops)
		} else {
			ws.request.send(mail{Letter: l, peer: w})
		}
	}
}

func (ws *walkState) stopFromOutside(loop *spec.Loop, at wire.Indices) {
	if ls := &ws.loops[loop.Index]; ls.outside == nil || slices.Compare(at.List(), ls.outside.List()) > 0 {
		ls.outside = new(at)
	}
}

func (ws *walkState) memberDone(loop *spec.Loop) {
	ls, r := &ws.loops[loop.Index], ws.request
	ls.pending--
	if ls.pending > 0 {
		return
	}
	if loop.Parent == nil {
		ws.reportDone()
		return
	}
	loops := ws.indices(loop)
	if ls.outside != nil && slices.Equal(ls.outside.List(), loops.At[:ls.outside.Depth]) {
		ls.stop = true
	}
	for _, w := range ws.routes[loop.Index].workers {
		if w != ws.rt.self {
			verdict := ws.letter(wire.LetterVerdict, loop.Index)
			verdict.Loops, verdict.Flag = *loops, ls.stop
			r.send(mail{Letter: verdict, peer: w})
		}
	}
	ws.endIteration(loop)
}

func (ws *walkState) handleVerdict(loop *spec.Loop, stop bool) {
	ls := &ws.loops[loop.Index]
	ls.verdicts++
	ls.peerStop = ls.peerStop || stop
	if ls.pending == 0 && ws.routes[loop.Index].members > 0 {
		ws.endIteration(loop)
	}
}

// endIteration ends a loop or counts it up, once all its members have completed.
// Even the last iteration waits for that: a leader that went on alone could
// announce a step that its follower cannot reach without a later one.
func (ws *walkState) endIteration(loop *spec.Loop) {
	ls, ending := &ws.loops[loop.Index], ws.ending(loop)
	if ls.verdicts < len(ws.routes[loop.Index].workers)-1 {
		return
	}
	if len(ws.request.parked) > 0 {
		ws.request.markDirty()
	}
	for _, slot := range loop.Slots {
		s := &ws.slots[slot.Index]
		ws.rt.release(&s[current])
		s[current], s[upcoming] = s[upcoming], 0
		if ending {
			ws.rt.release(&s[current])
		}
	}
	if ending {
		ws.endLoop(loop)
		return
	}
	for _, out := range loop.Outputs {
		if !out.Accumulates {
			ws.emptyCache(out)
		}
	}
	ls.indices.At[ls.indices.Depth-1]++
	ws.beginIteration(loop)
}

func (ws *walkState) endLoop(loop *spec.Loop) {
	r := ws.request
	ws.loops[loop.Index].ended = true
	for _, slot := range loop.Holds {
		ws.rt.release(&ws.slots[slot.Index][current])
	}
	for _, n := range loop.Nodes {
		ws.nodes[n.Index].discardAhead()
	}
	for _, out := range loop.Outputs {
		if !r.routing.runs(out.Node) {
			continue
		}
		ws.rt.ids = ws.rt.ids[:0]
		for _, hold := range ws.caches[out.Index] {
			ws.rt.ids = append(ws.rt.ids, ws.rt.store.IDs(hold)...)
		}
		if len(ws.rt.ids) > maxValue {
			r.failf(wire.TooLarge, "loop %q accumulated %d tensors of %q, above the limit of %d",
				loop.Name, len(ws.rt.ids), out.Name, maxValue)
			return
		}
		all := r.hold(ws.rt.ids)
		ws.emptyCache(out)
		ws.emit(out, loop.Parent, &all)
		ws.rt.release(&all)
	}
	ws.memberDone(loop.Parent)
}

func (ws *walkState) emptyCache(out *spec.Output) {
	ws.rt.releaseAll(ws.caches[out.Index])
	ws.caches[out.Index] = ws.caches[out.Index][:0]
}
