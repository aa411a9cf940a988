package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// loopState is how far a loop has come on this worker.
type loopState struct {
	index   uint32
	pending int // members on this worker that have yet to complete in this iteration
	heard   int // verdicts of other workers
	ended   bool

	stop, heardStop bool
	outside         *wire.Indices // where a node outside it has stopped it
}

// beginIteration begins the iteration that a loop's index names, and the first of its inner loops.
func (rt *Runtime) beginIteration(ws *walkState, loop *spec.Loop) {
	ls := &ws.loops[loop.Index]
	*ls = loopState{index: ls.index, pending: ws.routes[loop.Index].members, outside: ls.outside}
	for _, inner := range loop.Loops {
		ws.loops[inner.Index].index = 0
		rt.beginIteration(ws, inner)
	}
	for _, n := range loop.Nodes {
		ws.nodes[n.Index].done = false
		rt.consider(&ws.nodes[n.Index])
	}
}

func (ws *walkState) indices(loop *spec.Loop) (x wire.Indices) {
	x.Depth = uint8(len(loop.Chain))
	for i, l := range loop.Chain {
		x.At[i] = ws.loops[l.Index].index
	}
	return x
}

// ending reports whether this iteration is known to be a loop's last.
func (ws *walkState) ending(loop *spec.Loop) bool {
	ls := &ws.loops[loop.Index]
	return ls.stop || ls.heardStop || ls.index+1 >= loop.Max
}

// stop stops a loop after its current iteration. Its other workers learn of that
// from the verdict, or if the node is outside it, from a letter.
func (rt *Runtime) stop(ws *walkState, by *spec.Node, loop *spec.Loop) {
	if by.Loop.Within(loop) {
		ws.loops[loop.Index].stop = true
		return
	}
	around := loop.Parent
	for !by.Loop.Within(around) {
		around = around.Parent
	}
	r := ws.request
	l := wire.Letter{
		Kind: wire.LetterStop, Request: r.handle, Walk: uint32(ws.walk.Index), Pass: ws.pass,
		Index: uint32(loop.Index), Loops: ws.indices(around),
	}
	for _, w := range ws.routes[loop.Index].workers {
		if w == rt.self {
			ws.stopFromOutside(loop, l.Loops)
		} else {
			rt.send(r, mail{Letter: l, peer: w})
		}
	}
}

func (ws *walkState) stopFromOutside(loop *spec.Loop, at wire.Indices) {
	if ls := &ws.loops[loop.Index]; ls.outside == nil || slices.Compare(at.List(), ls.outside.List()) > 0 {
		ls.outside = new(at)
	}
}

func (rt *Runtime) memberDone(ws *walkState, loop *spec.Loop) {
	ls, r := &ws.loops[loop.Index], ws.request
	ls.pending--
	if ls.pending > 0 {
		return
	}
	if loop.Parent == nil {
		rt.report(ws)
		return
	}
	loops := ws.indices(loop)
	if ls.outside != nil && slices.Equal(ls.outside.List(), loops.At[:ls.outside.Depth]) {
		ls.stop = true
	}
	for _, w := range ws.routes[loop.Index].workers {
		if w != rt.self {
			rt.send(r, mail{peer: w, Letter: wire.Letter{
				Kind: wire.LetterVerdict, Request: r.handle, Walk: uint32(ws.walk.Index), Pass: ws.pass,
				Index: uint32(loop.Index), Loops: loops, Flag: ls.stop,
			}})
		}
	}
	rt.endIteration(ws, loop)
}

func (rt *Runtime) hear(ws *walkState, loop *spec.Loop, stop bool) {
	ls := &ws.loops[loop.Index]
	ls.heard++
	ls.heardStop = ls.heardStop || stop
	if ls.pending == 0 && ws.routes[loop.Index].members > 0 {
		rt.endIteration(ws, loop)
	}
}

// endIteration ends a loop or counts it up, once all its members have completed.
// Even the last iteration waits for that: a leader that went on alone could
// announce a step that its follower cannot reach without a later one.
func (rt *Runtime) endIteration(ws *walkState, loop *spec.Loop) {
	ls, ending := &ws.loops[loop.Index], ws.ending(loop)
	if ls.heard < len(ws.routes[loop.Index].workers)-1 {
		return
	}
	if len(ws.request.parked) > 0 {
		rt.touch(ws.request)
	}
	for _, slot := range loop.Slots {
		s := &ws.slots[slot.Index]
		rt.release(&s[current])
		s[current], s[upcoming] = s[upcoming], 0
		if ending {
			rt.release(&s[current])
		}
	}
	if ending {
		rt.endLoop(ws, loop)
		return
	}
	for _, out := range loop.Outputs {
		if !out.Accumulates {
			rt.emptyCache(ws, out)
		}
	}
	ls.index++
	rt.beginIteration(ws, loop)
}

func (rt *Runtime) endLoop(ws *walkState, loop *spec.Loop) {
	r := ws.request
	ws.loops[loop.Index].ended = true
	for _, slot := range loop.Holds {
		rt.release(&ws.slots[slot.Index][current])
	}
	for _, n := range loop.Nodes {
		rt.discardAhead(&ws.nodes[n.Index])
	}
	for _, out := range loop.Outputs {
		if !r.routing.runs(out.Node) {
			continue
		}
		rt.ids = rt.ids[:0]
		for _, hold := range ws.caches[out.Index] {
			rt.ids = append(rt.ids, rt.store.IDs(hold)...)
		}
		if len(rt.ids) > maxValue {
			rt.fail(r, wire.Errorf(wire.TooLarge, "loop %q accumulated %d tensors of %q, above the limit of %d",
				loop.Name, len(rt.ids), out.Name, maxValue))
			return
		}
		all := rt.store.Hold(r.holder, rt.now, rt.ids)
		rt.emptyCache(ws, out)
		rt.emit(ws, out, loop.Parent, &all)
		rt.release(&all)
	}
	rt.memberDone(ws, loop.Parent)
}

func (rt *Runtime) emptyCache(ws *walkState, out *spec.Output) {
	for i := range ws.caches[out.Index] {
		rt.release(&ws.caches[out.Index][i])
	}
	ws.caches[out.Index] = ws.caches[out.Index][:0]
}
