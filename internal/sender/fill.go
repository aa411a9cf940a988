package sender

import (
	"context"
	"errors"
	"iter"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/internal/filemap"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// move is a cpu.Move.
type move = struct{ Dst, Src []byte }

// copyStep is how many host bytes are copied between checks of the context.
const copyStep = 64 << 20

// Target is where and how a batch is written.
type Target struct {
	Places wire.Places
	// Segment returns a segment's writable memory, or nil if it is not known.
	Segment func(id uint32) []byte
	// CopyHost is cpu.CopyAndNotify, and Soon what it is to call in the last copy.
	CopyHost func([]move, func())
	Soon     func()
	// AddDevice is told of each device source, which Fill leaves to the caller.
	// The capacity of dst reaches to the end of its segment.
	AddDevice func(dst []byte, src *Source)
	// Copied, if not nil, counts the host bytes as they are copied.
	Copied *atomic.Int64
}

// Fill copies the batch's host sources to their places. It fails if one lies in a file that has changed.
func (b *Batch) Fill(ctx context.Context, t Target) error {
	if !filemap.Any() {
		return b.fill(ctx, t)
	}
	return GuardFiles(b.hostSources, func() error { return b.fill(ctx, t) })
}

func (b *Batch) fill(ctx context.Context, t Target) error {
	together := t.Places.Together()
	if !together && len(t.Places) != len(b.Sources)*wire.PlaceSize {
		return wire.Errorf(wire.Invalid, "the worker reserved %d places for %d tensors",
			len(t.Places)/wire.PlaceSize, len(b.Sources))
	}
	pending, left := 0, b.Bytes
	flush := func() error {
		left -= int64(pending)
		if left == 0 {
			t.CopyHost(b.moves, t.Soon)
		} else {
			t.CopyHost(b.moves, nil)
		}
		if t.Copied != nil {
			t.Copied.Add(int64(pending))
		}
		clear(b.moves)
		b.moves = b.moves[:0]
		pending = 0
		return ctx.Err()
	}
	var id, segment uint32
	var memory []byte
	var offset, end int64
	if together {
		segment, end = t.Places.At(0)
	}
	for i := range b.Sources {
		source := &b.Sources[i]
		if source.Size == 0 {
			continue
		}
		if together {
			offset = wire.Start(end, source.Joined)
			end = offset + source.Size
		} else {
			segment, offset = t.Places.At(i)
		}
		if segment != id {
			id = segment
			memory = t.Segment(segment)
		}
		if !wire.Within(offset, source.Size, int64(len(memory))) {
			return wire.Errorf(wire.Lost, "the space reserved in segment %d is not mapped", segment)
		}
		dst := memory[offset : offset+source.Size]
		if source.Device != 0 {
			t.AddDevice(dst, source)
		} else if source.Strided != nil {
			source.Strided.Pack(dst)
			pending += len(dst)
		}
		for src := source.Host; len(src) > 0 || pending >= copyStep; {
			n := min(len(src), copyStep)
			b.moves = append(b.moves, move{})
			m := &b.moves[len(b.moves)-1]
			m.Dst, m.Src = dst, src[:n]
			dst, src = dst[n:], src[n:]
			pending += n
			if pending >= copyStep {
				if err := flush(); err != nil {
					return err
				}
			}
		}
	}
	return flush()
}

// GuardFiles calls read, which reads the sources. If a file that one of them lies
// in has changed or cannot be read, the error is of the kind Invalid, and names it.
func GuardFiles(sources iter.Seq[[]byte], read func() error) error {
	err := filemap.Guard(sources, read)
	changed, ok := errors.AsType[*filemap.Error](err)
	if ok {
		return wire.Errorf(wire.Invalid, "%v", changed)
	}
	return err
}

// hostSources yields the memory of each source that is in the host's.
func (b *Batch) hostSources(yield func([]byte) bool) {
	for i := range b.Sources {
		data := b.Sources[i].Host
		if b.Sources[i].Strided != nil {
			data = b.Sources[i].Strided.Data
		}
		if !yield(data) {
			return
		}
	}
}
