// Package coretest drives a core and its features with frames, and without sockets or processes.
package coretest

import (
	"context"
	"log/slog"
	"os"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// ArenaSize is that of a Node.
const ArenaSize = 64 << 10

// Box is an outbox that keeps frames as their receiver would decode them.
type Box struct {
	mu              sync.Mutex
	queued, flushed []wire.Frame
}

func (b *Box) Queue(f wire.Frame, _ *os.File) {
	decoded, _, err := new(wire.Codec).Decode(wire.Append(nil, f))
	if err != nil {
		panic(err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queued = append(b.queued, decoded)
}

func (b *Box) Flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.flushed, b.queued = append(b.flushed, b.queued...), nil
}

// Unflushed reports whether a frame has been queued, and not yet flushed.
func (b *Box) Unflushed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.queued) > 0
}

// Take removes and returns the frames that have been flushed.
func (b *Box) Take() (frames []wire.Frame) {
	b.mu.Lock()
	defer b.mu.Unlock()
	frames, b.flushed = b.flushed, nil
	return frames
}

// Next waits for the next frame of a kind, and drops those that came with it.
func Next[F wire.Frame](t require.TestingT, b *Box) (found F) {
	Await(t, "a frame", func() (ok bool) {
		for _, f := range b.Take() {
			if found, ok = f.(F); ok {
				break
			}
		}
		return ok
	})
	return found
}

// Await polls until done, and fails the test if that takes far too long.
func Await(t require.TestingT, what string, done func() bool) {
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(10 * time.Microsecond) {
		require.True(t, time.Now().Before(deadline), "waiting for %s", what)
	}
}

// Node is a core without features, with an arena of one segment.
type Node struct {
	*core.Core
	Bytes   []byte   // of that segment
	dialled []string // under the core's lock
}

// NewNode makes a node, which the caller must close. Its generation is the first byte of its name.
func NewNode(t require.TestingT, name string, channelLimit int64) *Node {
	n := new(Node)
	var err error
	n.Core, err = core.New(core.Config{
		Name: name, Generation: uint64(name[0]), ChannelLimit: channelLimit,
		Arena:      arena.Config{Name: name, Capacity: ArenaSize, SegmentSize: ArenaSize},
		Events:     events.New(1),
		Log:        slog.New(slog.DiscardHandler),
		Connect:    func(worker string) { n.dialled = append(n.dialled, worker) },
		OnThisHost: func(string) bool { return false },
		Pin:        func(s *arena.Segment) { n.Bytes = s.Bytes() },
		Unpin:      func(*arena.Segment) {},
	})
	require.NoError(t, err)
	return n
}

// FromPeer is HandlePeer for frames without files.
func (n *Node) FromPeer(p *core.Peer, frames ...wire.Frame) error {
	received := make([]wire.Received, len(frames))
	for i, f := range frames {
		received[i].Frame = f
	}
	return n.HandlePeer(p, received)
}

// FailDials fails every link that the core has asked for, and that is not up. It reports whether it asked for any.
func (n *Node) FailDials() bool {
	var dialled []string
	n.Do(func() { dialled, n.dialled = n.dialled, nil })
	for _, worker := range dialled {
		n.Unreachable(worker, wire.Errorf(wire.Unreachable, "it is not running"))
	}
	return len(dialled) > 0
}

// ClearOut purges every channel and drops every key.
func (n *Node) ClearOut(t require.TestingT) {
	s, status := n.Open("janitor", new(Box), false), n.Status()
	for _, channel := range status.Channels {
		require.NoError(t, n.Handle(s, &wire.Purge{Address: n.Name + "/" + channel.Name}))
	}
	for _, key := range status.Keys {
		require.NoError(t, n.Handle(s, &wire.Drop{Address: n.Name + "/" + key.Name}))
	}
	n.EOF(s)
}

// RequireEmpty checks that nothing is left of clients and peers that have all gone.
func (n *Node) RequireEmpty(t require.TestingT) {
	own, others := n.Unfinished()
	require.Zero(t, [2]int{own, others}, "unfinished passes")
	Await(t, "the waits for the arena to end", func() (ended bool) {
		n.Do(func() { ended = n.Memory.Waiting == 0 })
		return ended
	})
	status := n.Status()
	require.Empty(t, status.Holders)
	require.Zero(t, status.Tensors)
	whole := wire.ArenaStatus{LimitBytes: ArenaSize, CapacityBytes: ArenaSize, LargestFreeBytes: ArenaSize, Segments: 1}
	require.Equal(t, whole, status.Arena)
	n.RequireZero(t, n.Core, "Channels.byName", "Keys.byName", "Gates.byLane", "Gates.byShare", "sessions",
		"Peers.byName", "Peers.byLink", "limits.overhead", "limits.claimed")
}

// RequireZero checks, under the lock, that some fields of a struct are empty or zero. They may be unexported.
func (n *Node) RequireZero(t require.TestingT, pointer any, paths ...string) {
	n.Do(func() {
		for _, path := range paths {
			v := reflect.ValueOf(pointer).Elem()
			for name := range strings.SplitSeq(path, ".") {
				v = v.FieldByName(name)
			}
			require.True(t, v.IsZero() || !v.CanInt() && v.Len() == 0, "%s is left on %s", path, n.Name)
		}
	})
}

// Transport is a function that pulls bytes from another host.
type Transport func(ctx context.Context, runs [][]byte) error

func (pull Transport) Pull(ctx context.Context, _ uint64, runs [][]byte, _ *bulk.Progress) error {
	return pull(ctx, runs)
}

// Table describes byte tensors named a, b, c and so on. A negative size is joined.
func Table(sizes ...int64) (t wire.Table) {
	for i, size := range sizes {
		var flags wire.Flags
		if size < 0 {
			size, flags = -size, wire.Joined
		}
		t.AddName(string(rune('a' + i)))
		t.AddSpec(tensor.U8, []int64{size}, flags)
	}
	return t
}

// Offsets returns where each tensor starts. It lays out those that have one place for all as the arena does.
func Offsets(places wire.Places, tensors []wire.Spec) []int64 {
	items, extents := make([]arena.Item, len(tensors)), make([]arena.Extent, len(tensors))
	for i, t := range tensors {
		items[i] = arena.Item{Size: t.Size, Joined: t.Flags&wire.Joined != 0}
	}
	together := places.Together() && len(tensors) != 1
	if together {
		segment, offset := places.At(0)
		arena.Lay(items, segment, offset, extents)
	}
	offsets := make([]int64, len(tensors))
	for i := range offsets {
		offsets[i] = extents[i].Offset
		if !together {
			_, offsets[i] = places.At(i)
		}
	}
	return offsets
}
