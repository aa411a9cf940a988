package core

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	arenaSize = 64 << 10
	patience  = 10 * time.Second
)

// box is an Outbox that keeps frames as their receiver would decode them.
type box struct {
	mu      sync.Mutex
	queued  []wire.Frame
	flushed []wire.Frame
}

func (b *box) Queue(f wire.Frame, _ *os.File) {
	decoded, _, err := new(wire.Codec).Decode(wire.Append(nil, f))
	if err != nil {
		panic(err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queued = append(b.queued, decoded)
}

func (b *box) Flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.flushed, b.queued = append(b.flushed, b.queued...), nil
}

func (b *box) unflushed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.queued) > 0
}

func (b *box) take() (frames []wire.Frame) {
	b.mu.Lock()
	defer b.mu.Unlock()
	frames, b.flushed = b.flushed, nil
	return frames
}

// node is a Core with an arena of one segment.
type node struct {
	*Core
	name   string
	memory []byte
}

func newNode(t require.TestingT, name string, channelLimit int64) *node {
	n := &node{name: name}
	var err error
	n.Core, err = New(Config{
		Events:       events.New(1),
		Name:         name,
		Generation:   uint64(name[0]),
		Arena:        arena.Config{Name: name, Capacity: arenaSize, SegmentSize: arenaSize},
		ChannelLimit: channelLimit,
		Log:          slog.New(slog.DiscardHandler),
		Connect:      func(string) {},
		Wake:         func() {},
		Neighbours:   func() []string { return nil },
		Reload:       func(context.Context, bool, time.Duration) wire.ReloadReport { return wire.ReloadReport{OK: true} },
		Pin:          func(s *arena.Segment) { n.memory = s.Bytes() },
		Unpin:        func(*arena.Segment) {},
	})
	require.NoError(t, err)
	return n
}

func (n *node) hello(link uint64) *wire.PeerHello {
	return &wire.PeerHello{Version: wire.Version, Name: n.name, Generation: n.config.Generation, Link: link}
}

// rest waits until every goroutine that reserves has ended or is in the arena's line.
func (n *node) rest(t require.TestingT) {
	await(t, "the reservers to rest", func() bool {
		n.lock()
		defer n.unlock()
		wanted := 0
		for s := range n.sessions {
			for _, send := range s.sends {
				if send.state == reserving && !send.failed() {
					wanted++
				}
			}
		}
		for p := range n.parties() { // a goroutine flushes after it has let go of the lock
			if b, ok := p.out.(*box); ok && b.unflushed() {
				return false
			}
		}
		return n.reserving == wanted && n.arena.Stats().Waiters == wanted
	})
}

func await(t require.TestingT, what string, done func() bool) {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Microsecond) {
		require.True(t, time.Now().Before(deadline), "waiting for %s", what)
	}
}

// failDials fails every link that the core has asked for.
func (n *node) failDials() {
	n.lock()
	dialled := slices.Sorted(maps.Keys(n.peers))
	n.unlock()
	for _, worker := range dialled {
		n.Unreachable(worker, wire.Errorf(wire.Unreachable, "it is not running"))
	}
}

// clearOut purges every channel and drops every key.
func (n *node) clearOut(t require.TestingT) {
	s, status := n.Open("janitor", new(box), false), n.Status()
	for _, channel := range status.Channels {
		require.NoError(t, n.Handle(s, &wire.Purge{Address: n.name + "/" + channel.Name}))
	}
	for _, key := range status.Keys {
		require.NoError(t, n.Handle(s, &wire.Drop{Address: n.name + "/" + key.Name}))
	}
	n.EOF(s)
}

func (n *node) requireEmpty(t require.TestingT) {
	own, shipped := n.Unfinished()
	require.Equal(t, [2]int{}, [2]int{own, shipped}, "unfinished passes")
	n.rest(t)
	status := n.Status()
	require.Empty(t, status.Holders)
	require.Zero(t, status.Tensors)
	require.Equal(t, wire.ArenaStatus{LimitBytes: arenaSize, CapacityBytes: arenaSize, LargestFreeBytes: arenaSize, Segments: 1}, status.Arena)
	n.lock()
	defer n.unlock()
	for what, left := range map[string]int{
		"queues": len(n.queues), "gates": len(n.gates), "keys": len(n.keys),
		"sessions": len(n.sessions), "peers": len(n.peers), "links": len(n.links),
		"weight": int(n.weight), "claims": int(n.claimed),
	} {
		require.Zero(t, left, "%s left on %s", what, n.name)
	}
}

func (n *node) requireSpent(t require.TestingT, s *Session) {
	n.lock()
	defer n.unlock()
	require.Zero(t, len(s.lanes), "lanes")
	require.Zero(t, len(s.deliveries), "deliveries")
	require.Zero(t, len(s.requests), "requests")
	require.Zero(t, s.blocked, "blocked sends")
}

// table describes byte tensors named a, b, c and so on. A negative size is joined.
func table(sizes ...int64) (t wire.Table) {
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
