package runtime

import (
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// timing is how a letter's pass and iteration compare with its request's.
type timing int8

const (
	late timing = iota - 1
	due
	early
	next // it is for the next iteration, and has a slot to wait in
)

func (rt *Runtime) due(r *request, l *wire.Letter) timing {
	switch l.Kind {
	case wire.LetterItems:
		return compare(l.Count, r.streams[l.Index].received())
	case wire.LetterEdge, wire.LetterVerdict, wire.LetterStop:
	default:
		return due
	}
	walk := rt.graph.Walks[l.Walk]
	ws := &r.walks[walk.Partition.Index]
	if t := compare(l.Pass, ws.pass); t != due {
		return t
	}
	if !ws.active || ws.walk != walk {
		return late
	}
	var chain []*spec.Loop
	back := false
	switch l.Kind {
	case wire.LetterEdge:
		chain, back = walk.Slots[l.Index].Loop.Chain, walk.Slots[l.Index].Back
	case wire.LetterVerdict:
		chain = walk.Loops[l.Index].Chain
	}
	for i, loop := range chain {
		switch ls, index := &ws.loops[loop.Index], l.Loops.At[i]; {
		case ls.ended:
			return late
		case back && i == len(chain)-1 && index == ls.index+1:
			return next
		case index != ls.index:
			return compare(index, ls.index)
		}
	}
	return due
}

func compare[T uint32 | uint64](letter, request T) timing {
	if letter < request {
		return late
	}
	if letter > request {
		return early
	}
	return due
}
