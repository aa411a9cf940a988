package core

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// reach says where a stage's peer is.
type reach int

const (
	alone reach = iota
	sameHost
	twoHosts
)

type actor byte

const (
	asker  actor = iota // a client
	server              // another
	thePeer
	theClock
	actors
)

// cue is an encoded frame from an actor, or with no body, its hanging up. The
// clock's body is a byte, whose square is the milliseconds that pass.
type cue struct {
	actor actor
	body  []byte
}

// stage is a Core in a synctest bubble, treated as the worker treats it: whoever
// breaks the protocol is dropped, and then connects again. A bystander holds a
// tensor from first to last.
type stage struct {
	*node
	t     *testing.T
	other string
	reach reach

	sessions [thePeer]*Session
	peer     *Peer
	boxes    [theClock]*box
	heard    [theClock][]wire.Frame // by each actor, until a scene takes it
	played   []cue

	bystander *Session
	held      []byte
}

var (
	errHungUp = errors.New("it hung up")
	heldBytes = bytes.Repeat([]byte{0xB5}, 64)
)

func newStage(t *testing.T, name, other string, r reach) *stage {
	s := &stage{node: newNode(t, name, arenaSize), t: t, other: other, reach: r}
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	s.config.Neighbours = func() []string { return []string{other}[:min(r, 1)] }
	s.SetCacheBudget(arenaSize / 2)
	s.SetJobLimits(label.Profile{Labels: []string{name}}, 4)
	s.bystander, s.held = s.receiveOwn(int64(len(heldBytes)))
	clear(s.memory) // the tag "invariants" overwrites what is freed
	copy(s.held, heldBytes)
	for a := range theClock {
		s.connect(a)
	}
	return s
}

// receiveOwn has a new client send itself a tensor and finish the pass, and returns the view that it keeps.
func (s *stage) receiveOwn(size int64) (*Session, []byte) {
	out := new(box)
	session := s.Open("bystander", out, false)
	require.NoError(s.t, s.Handle(session, &wire.Recv{ID: 1, Channel: "own"}, &wire.Send{ID: 2, Passes: []wire.Pass{{To: []string{s.name + "/own"}, Table: table(size)}}}))
	synctest.Wait()
	require.NoError(s.t, s.Handle(session, &wire.Commit{ID: 2}))
	frames := out.take()
	for _, f := range frames {
		if f, ok := f.(*wire.Deliver); ok {
			require.NoError(s.t, s.Handle(session, &wire.End{Delivery: f.Passes[0].ID, Verdict: wire.Finish}, &wire.Return{Lease: ^uint64(0)}))
			_, offset := f.Passes[0].Places.At(0)
			return session, s.memory[offset:][:size]
		}
	}
	require.FailNow(s.t, "an honest pass was not delivered", "%+v", frames)
	return nil, nil
}

func (s *stage) connect(a actor) {
	s.boxes[a] = new(box)
	if a < thePeer {
		s.sessions[a] = s.Open("client", s.boxes[a], false)
		return
	}
	hello := &wire.PeerHello{Name: s.other, Generation: uint64(s.other[0]), Link: uint64(len(s.played)) + 1}
	switch s.reach {
	case sameHost:
		s.peer = s.PeerUp(hello, s.boxes[a], nil, nil)
	case twoHosts:
		s.peer = s.PeerUp(hello, s.boxes[a], nil, pullZeros)
	}
}

// pullZeros takes a millisecond, so that frames can come meanwhile.
func pullZeros(ctx context.Context, _ uint64, runs [][]byte, _ *bulk.Progress) error {
	select {
	case <-ctx.Done():
	case <-time.After(time.Millisecond):
	}
	for _, run := range runs {
		clear(run)
	}
	return ctx.Err()
}

func (s *stage) drop(a actor, why error) {
	if a == thePeer && s.peer != nil {
		s.PeerDown(s.peer, why)
		s.PeerReleased(s.peer)
	} else if a < thePeer {
		if why != errHungUp {
			s.Dismiss(s.sessions[a], why)
		}
		s.EOF(s.sessions[a])
	}
}

// play returns the error for which the actor was dropped, if it was.
func (s *stage) play(c cue) (err error) {
	s.played = append(s.played, c)
	if c.actor == theClock {
		s.failDials()
		if len(c.body) > 0 {
			time.Sleep(time.Duration(c.body[0]) * time.Duration(c.body[0]) * time.Millisecond)
		}
	} else if err = s.handle(c); err != nil {
		s.drop(c.actor, err)
		s.connect(c.actor)
	}
	synctest.Wait()
	for a, out := range s.boxes {
		for _, f := range out.take() {
			s.write(f)
			s.heard[a] = append(s.heard[a], f)
		}
	}
	return err
}

func (s *stage) handle(c cue) error {
	if len(c.body) == 0 {
		return errHungUp
	}
	f, _, err := new(wire.Codec).Decode(bytes.Clone(c.body))
	deploy, deploys := f.(*wire.Deploy)
	switch {
	case err != nil, c.actor == thePeer && s.peer == nil: // it never reaches the core
	case c.actor == thePeer:
		return s.HandlePeer(s.peer, []PeerFrame{{Frame: f}})
	case !deploys:
		return s.Handle(s.sessions[c.actor], f)
	default:
		if g, err := spec.Compile("the graph file", deploy.Source); err == nil {
			_ = s.Deploy(g, slices.Repeat([]string{s.name}, g.Vacancies()), deploy.Replace)
		}
	}
	return nil
}

// write uses the space that a frame gives to a client.
func (s *stage) write(f wire.Frame) {
	switch f := f.(type) {
	case *wire.Lend:
		clear(s.memory[f.Offset:][:f.Size])
	case *wire.Reserved:
		for i := range len(f.Places) / wire.PlaceSize {
			if segment, offset := f.Places.At(i); segment != 0 {
				s.memory[offset] = 0
			}
		}
	}
}

// requireUnharmed sends the actors away, and removes what is meant to outlive
// them. The whole arena must then be free, and take an honest pass.
func (s *stage) requireUnharmed() {
	status := s.Status()
	for a := range theClock {
		s.drop(a, errHungUp)
	}
	require.Equal(s.t, heldBytes, s.held, "the bystander's tensor")
	for _, g := range status.Graphs {
		require.NoError(s.t, s.Handle(s.bystander, &wire.Undeploy{Graph: g.Name}))
	}
	s.lock()
	jobs := s.router().Latest()
	s.unlock()
	for _, j := range jobs {
		require.NoError(s.t, s.Handle(s.bystander, &wire.JobQuery{Job: j.ID, Cancel: wire.AtOnce}))
	}
	s.EOF(s.bystander)
	for range 2 {
		synctest.Wait()
		s.failDials()
		time.Sleep(cacheTick)
	}
	s.SetCacheBudget(0)
	s.clearOut(s.t)
	session, _ := s.receiveOwn(arenaSize)
	s.EOF(session)
	s.requireEmpty(s.t)

	s.lock()
	defer s.unlock()
	require.Zero(s.t, [...]int{
		len(s.graphs), len(s.instances), len(s.waitingMail), len(s.cache.copies), len(s.cache.downloads), int(s.cache.used),
		len(s.jobs.assignments), len(s.jobs.crews), len(s.jobs.shipments), len(s.jobs.unclaimed), len(s.jobs.unsent), len(s.jobs.gates), s.guests,
	})
}
