package framefuzz

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/cache"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/reload"
	"github.com/tensorferry/tensorferry/internal/remote"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/weights"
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
	*worker
	t     *testing.T
	other string
	reach reach

	sessions [thePeer]*core.Session
	peer     *core.Peer
	boxes    [theClock]*coretest.Box
	received [theClock][]wire.Frame // by each actor, until a scene takes it
	played   []cue

	bystander *core.Session
	held      []byte
}

var (
	errHungUp = errors.New("it hung up")
	heldBytes = bytes.Repeat([]byte{0xB5}, 64)
)

// worker is a core with all its features.
type worker struct {
	*coretest.Node
	remote  *remote.Feature
	graphs  *graph.Feature
	jobs    *jobs.Feature
	weights *weights.Feature
	caches  *cache.Feature
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func withFeatures(t require.TestingT, name string, channelLimit int64, neighbours func() []string) *worker {
	n := coretest.NewNode(t, name, channelLimit)
	c := n.Core
	w := &worker{Node: n, remote: core.Add(c, remote.New(c)), graphs: core.Add(c, graph.New(c))}
	w.remote.Mailbox = w.graphs.Mailbox()
	w.weights = core.Add(c, weights.New(c, coretest.ArenaSize/2, neighbours))
	w.jobs = core.Add(c, jobs.New(c, jobs.Config{
		Profile: label.Profile{Labels: []string{name}}, Limit: 4, Wake: func() {}, Neighbours: neighbours, Graphs: w.graphs.Names,
		Weights: w.weights.Available, PinWeights: func(hashes []string, notify func(wire.Error)) jobs.Pin { return w.weights.Pin(hashes, notify) },
	}))
	c.Do(func() { w.weights.OnChange = w.jobs.WeightsChanged })
	w.caches = core.Add(c, cache.New(c, cache.Config{Budget: coretest.ArenaSize / 2, Weights: w.weights, Neighbours: neighbours}))
	core.Add(c, reload.New(c, func(context.Context, bool, time.Duration) wire.ReloadReport { return wire.ReloadReport{OK: true} }))
	return w
}

func newStage(t *testing.T, name, other string, r reach) *stage {
	s := &stage{t: t, other: other, reach: r}
	s.worker = withFeatures(t, name, coretest.ArenaSize, func() []string { return []string{other}[:min(r, 1)] })
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	s.bystander, s.held = s.receiveOwn(int64(len(heldBytes)))
	clear(s.Bytes) // the tag "invariants" overwrites what is freed
	copy(s.held, heldBytes)
	for a := range theClock {
		s.connect(a)
	}
	return s
}

// receiveOwn has a new client send itself a tensor and finish the pass, and returns the view that it keeps.
func (s *stage) receiveOwn(size int64) (*core.Session, []byte) {
	out := new(coretest.Box)
	session := s.Open("bystander", out, false)
	require.NoError(s.t, s.Handle(session, &wire.Recv{ID: 1, Channel: "own"}, &wire.Send{ID: 2, Passes: []wire.Pass{{To: []string{s.Name + "/own"}, Table: coretest.Table(size)}}}))
	synctest.Wait()
	require.NoError(s.t, s.Handle(session, &wire.Commit{ID: 2}))
	frames := out.Take()
	for _, f := range frames {
		if f, ok := f.(*wire.Deliver); ok {
			require.NoError(s.t, s.Handle(session, &wire.End{Delivery: f.Passes[0].ID, Verdict: wire.Finish}, &wire.Return{Lease: ^uint64(0)}))
			_, offset := f.Passes[0].Places.At(0)
			return session, s.Bytes[offset:][:size]
		}
	}
	require.FailNow(s.t, "an honest pass was not delivered", "%+v", frames)
	return nil, nil
}

func (s *stage) connect(a actor) {
	s.boxes[a] = new(coretest.Box)
	if a < thePeer {
		s.sessions[a] = s.Open("client", s.boxes[a], false)
		s.sessions[a].Brief = a == 0
		return
	}
	hello := &wire.PeerHello{Name: s.other, Generation: uint64(s.other[0]), Link: uint64(len(s.played)) + 1, Brief: true}
	switch s.reach {
	case sameHost:
		s.peer = s.PeerUp(hello, s.boxes[a], nil, nil)
	case twoHosts:
		s.peer = s.remote.Link(hello, s.boxes[a], coretest.Transport(pullZeros))
	}
}

// pullZeros takes a millisecond, so that frames can come meanwhile.
func pullZeros(ctx context.Context, runs [][]byte) error {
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
		s.FailDials()
		if len(c.body) > 0 {
			time.Sleep(time.Duration(c.body[0]) * time.Duration(c.body[0]) * time.Millisecond)
		}
	} else if err = s.handle(c); err != nil {
		s.drop(c.actor, err)
		s.connect(c.actor)
	}
	synctest.Wait()
	for a, out := range s.boxes {
		for _, f := range out.Take() {
			s.write(f)
			s.received[a] = append(s.received[a], f)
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
		return s.FromPeer(s.peer, f)
	case !deploys:
		return s.Handle(s.sessions[c.actor], f)
	default:
		if g, err := spec.Compile("the graph file", deploy.Source); err == nil {
			_ = s.graphs.Deploy(g, slices.Repeat([]string{s.Name}, g.Vacancies()), deploy.Replace)
		}
	}
	return nil
}

// write uses the space that a frame gives to a client.
func (s *stage) write(f wire.Frame) {
	switch f := f.(type) {
	case *wire.Lend:
		clear(s.Bytes[f.Offset:][:f.Size])
	case *wire.Reserved:
		for i := range len(f.Places) / wire.PlaceSize {
			if segment, offset := f.Places.At(i); segment != 0 {
				s.Bytes[offset] = 0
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
	lister := new(coretest.Box)
	session := s.Open("lister", lister, false)
	require.NoError(s.t, s.Handle(session, &wire.JobQuery{ID: 1, Job: s.Name + "/*"}))
	var listed wire.JobAnswer
	require.NoError(s.t, json.Unmarshal(coretest.Next[*wire.Reply](s.t, lister).Body, &listed))
	s.EOF(session)
	for _, j := range listed.Jobs {
		require.NoError(s.t, s.Handle(s.bystander, &wire.JobQuery{Job: j.ID, Cancel: wire.AtOnce}))
	}
	s.EOF(s.bystander)
	for range 2 {
		synctest.Wait()
		s.FailDials()
		time.Sleep(100 * time.Millisecond)
	}
	s.weights.SetBudget(0)
	s.caches.SetBudget(-1) // an entry may have no bytes
	s.ClearOut(s.t)
	session, _ = s.receiveOwn(coretest.ArenaSize)
	s.EOF(session)
	s.RequireEmpty(s.t)

	s.RequireZero(s.t, s.graphs, "deployments", "instances", "runners", "requests")
	s.RequireZero(s.t, s.remote, "waitingMail")
	s.RequireZero(s.t, s.weights, "files", "downloads", "used")
	s.RequireZero(s.t, s.caches, "requests", "used", "overhead")
	s.RequireZero(s.t, s.jobs, "assignments", "groups", "shipments", "unclaimed", "unsent", "owned", "runners")
}
