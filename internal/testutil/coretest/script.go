package coretest

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Script is some workers on a fake clock. Each step of a script returns once
// nothing more can happen without another step, so a test never polls.
type Script struct {
	*testing.T
	workers  []*Worker
	lastLink uint64
}

// Run runs a script.
func Run(t *testing.T, script func(s *Script)) {
	synctest.Test(t, func(t *testing.T) { script(&Script{T: t}) })
}

// Worker is a Node in a script.
type Worker struct {
	*Node
	Stopped bool // it reads nothing from its peers

	s       *Script
	clients []*Client
	links   []*link
}

// link is one worker's end of a link.
type link struct {
	Box
	id   uint64
	peer *core.Peer
	to   *Worker
}

// Worker starts a worker whose channels may fill its arena.
func (s *Script) Worker(name string) *Worker {
	w := &Worker{Node: NewNode(s, name, ArenaSize), s: s}
	s.Cleanup(func() { require.NoError(s, w.Close()) })
	s.workers = append(s.workers, w)
	return w
}

// Link links two workers of one host.
func (s *Script) Link(a, b *Worker) {
	s.LinkWith(a, b, func(w *Worker, hello *wire.PeerHello, out wire.Outbox) *core.Peer {
		return w.PeerUp(hello, out, nil, nil)
	})
}

// LinkWith links two workers, and calls up for each end.
func (s *Script) LinkWith(a, b *Worker, up func(*Worker, *wire.PeerHello, wire.Outbox) *core.Peer) {
	s.lastLink++
	for w, other := range map[*Worker]*Worker{a: b, b: a} {
		l := &link{id: s.lastLink, to: other}
		l.peer = up(w, &wire.PeerHello{Name: other.Name, Generation: other.Generation, Link: l.id, Brief: true}, l)
		w.links = append(w.links, l)
	}
	s.Settle()
}

// Peer returns what a worker knows another as.
func (w *Worker) Peer(other *Worker) *core.Peer {
	return w.links[slices.IndexFunc(w.links, func(l *link) bool { return l.to == other })].peer
}

// Kill ends a worker without a word to its peers.
func (w *Worker) Kill() {
	w.Stopped = true
	w.s.workers = slices.DeleteFunc(w.s.workers, func(other *Worker) bool { return other == w })
	for _, l := range w.links {
		l.to.PeerDown(l.to.Peer(w), errors.New("it was killed"))
		l.to.PeerReleased(l.to.Peer(w))
	}
	w.s.Settle()
}

// Settle carries frames until nobody has anything left to say.
func (s *Script) Settle() {
	for busy := true; busy; {
		synctest.Wait()
		busy = false
		for _, w := range s.workers {
			busy = w.carry() || busy
		}
	}
}

func (w *Worker) carry() (busy bool) {
	busy = w.FailDials()
	for _, l := range w.links {
		if l.to.Stopped {
			continue
		}
		for _, f := range l.Take() {
			require.NoError(w.s, l.to.FromPeer(l.to.Peer(w), f))
			busy = true
		}
	}
	for _, c := range w.clients {
		for _, f := range c.box.Take() {
			c.handle(f)
			busy = true
		}
	}
	return busy
}

// Sleep lets time pass.
func (s *Script) Sleep(d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); s.Settle() {
		time.Sleep(min(time.Until(end), 10*time.Millisecond))
	}
}

// RequireIdle checks that no worker has a pass, a key, a channel or a hold.
func (s *Script) RequireIdle() {
	s.Helper()
	for _, w := range s.workers {
		status := w.Status()
		require.Empty(s, status.Holders, w.Name)
		require.Empty(s, status.Channels, w.Name)
		require.Empty(s, status.Keys, w.Name)
		require.Zero(s, [3]int{int(status.Arena.UsedBytes), status.Tensors, status.WaitingSends}, w.Name)
	}
}

// At returns the address of one of the worker's channels or keys.
func (w *Worker) At(name string) string { return w.Name + "/" + name }
