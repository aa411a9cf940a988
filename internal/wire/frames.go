package wire

import (
	"reflect"
	"slices"
)

// Frame is a message of either protocol.
type Frame interface {
	record
	kind() kind
}

// kind is the first element of a frame. The numbers never change.
type kind uint32

// frames makes an empty frame of each kind.
var frames = byKind(slices.Concat(weightFrames, graphFrames, jobFrames, []func() Frame{
	empty[Hello], empty[Welcome], empty[Bye], empty[Leave], empty[Segment], empty[Retire],
	empty[Source], empty[SourceGone], empty[Cancel], empty[Reply], empty[Inspect], empty[Send],
	empty[Reserve], empty[Reserved], empty[Commit], empty[Abort], empty[Progress], empty[Lend],
	empty[Recall], empty[Return], empty[Recv], empty[Fetch], empty[Deliver], empty[End],
	empty[Release], empty[Adopt], empty[Purge], empty[Drop], empty[PeerHello], empty[Envelope],
	empty[Ship], empty[Shipped], empty[Revoke], empty[Import], empty[Unimport], empty[Pull],
	empty[Note], empty[Control], empty[Leaving], empty[Subscribe], empty[Events], empty[Begin],
	empty[Emit], empty[Conclude], empty[Explain], empty[Holders], empty[Crowded], empty[Fork],
}))

func empty[T any, P interface {
	*T
	Frame
}]() Frame {
	return P(new(T))
}

func byKind(makers []func() Frame) []func() Frame {
	table := make([]func() Frame, 128)
	for _, maker := range makers {
		table[maker().kind()] = maker
	}
	return table
}

func newFrame(k kind) Frame {
	if int(k) >= len(frames) || frames[k] == nil {
		return &Unknown{Kind: uint32(k)}
	}
	return frames[k]()
}

// Unknown stands for a frame of a kind that this build does not know.
type Unknown struct {
	Kind uint32
}

func (f *Unknown) kind() kind  { return kind(f.Kind) }
func (*Unknown) fields(*Codec) {}

// Name returns the name of a frame's kind, for messages.
func Name(f Frame) string {
	return reflect.TypeOf(f).Elem().Name()
}
