package core_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// script drives one session by hand.
type script struct {
	t        *testing.T
	node     *coretest.Node
	session  *core.Session
	box      coretest.Box
	received []wire.Frame
}

func scripted(t *testing.T, channelLimit int64) (n *coretest.Node, open func() *script) {
	n = coretest.NewNode(t, "a", channelLimit)
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	return n, func() *script {
		s := &script{t: t, node: n}
		s.session = n.Open("client", &s.box, false)
		return s
	}
}

func (s *script) post(frames ...wire.Frame) {
	s.t.Helper()
	require.NoError(s.t, s.node.Handle(s.session, frames...))
	rest(s.t, s.node)
}

func sendTo(id uint64, size int64, to ...string) *wire.Send {
	return &wire.Send{ID: id, WantDone: true, Passes: []wire.Pass{{To: to, Table: coretest.Table(size)}}}
}

// received returns the frames of one kind that a session has had so far.
func received[F wire.Frame](s *script) (frames []F) {
	s.received = append(s.received, s.box.Take()...)
	for _, f := range s.received {
		if f, ok := f.(F); ok {
			frames = append(frames, f)
		}
	}
	return frames
}

func (s *script) reserved() (ids []uint64) {
	for _, f := range received[*wire.Reserved](s) {
		ids = append(ids, f.ID)
	}
	return ids
}

// consume finishes the next pass of a channel.
func (s *script) consume(channel string) {
	s.t.Helper()
	before := len(received[*wire.Deliver](s))
	s.post(&wire.Recv{Channel: channel})
	delivers := received[*wire.Deliver](s)
	require.Len(s.t, delivers, before+1, "no pass is in channel %s", channel)
	s.post(&wire.End{Delivery: delivers[before].Passes[0].ID, Verdict: wire.Finish, Release: true})
}

func TestLaterSendTakesNoSpaceBeforeAnEarlierOneToItsAddress(t *testing.T) {
	_, open := scripted(t, 1<<20)
	other, s := open(), open()
	other.post(sendTo(1, coretest.ArenaSize/2, "a/held"), &wire.Commit{ID: 1})

	s.post(sendTo(1, coretest.ArenaSize, "a/x"), sendTo(2, 4096, "a/x"), sendTo(3, 4096, "a/y"))
	require.Equal(t, []uint64{3}, s.reserved(), "only a send to another address may overtake")

	s.post(&wire.Abort{ID: 3})
	other.consume("held")
	require.Equal(t, []uint64{3, 1}, s.reserved())
	s.post(&wire.Commit{ID: 1})
	other.consume("x")
	require.Equal(t, []uint64{3, 1, 2}, s.reserved())
}

func TestCancellingAnEarlierSendWakesTheNext(t *testing.T) {
	_, open := scripted(t, 1<<20)
	s := open()
	s.post(sendTo(1, 4096, "a/held"), sendTo(2, coretest.ArenaSize, "a/x"), sendTo(3, 4096, "a/x"))
	s.post(&wire.Cancel{ID: 2})
	require.Equal(t, []uint64{1, 3}, s.reserved())
	require.ErrorIs(t, received[*wire.Progress](s)[0].Failures[0].Error, wire.Full)
}

func TestSendStuckAtOneGateDoesNotIdleAnother(t *testing.T) {
	_, open := scripted(t, 4096)
	filler, both, single := open(), open(), open()
	filler.post(sendTo(1, 4096, "a/x"), &wire.Commit{ID: 1})
	both.post(sendTo(1, 4096, "a/x", "a/y"))
	single.post(sendTo(1, 4096, "a/y"))
	require.Empty(t, both.reserved())
	require.Len(t, single.reserved(), 1)

	filler.consume("x")
	require.Len(t, both.reserved(), 1)
}

func TestSendWithSpacePassesOneThatWaitsForIt(t *testing.T) {
	_, open := scripted(t, 4096)
	builder, large := open(), open()
	builder.post(&wire.Reserve{ID: 1, Table: coretest.Table(4096)})
	large.post(sendTo(1, coretest.ArenaSize, "a/x"))
	builder.post(sendTo(1, 4096, "a/x"))
	builder.consume("x")
	require.Len(t, large.reserved(), 1)
}

func TestWhatCanNeverFitFailsWithoutWaitingForItsTurn(t *testing.T) {
	_, open := scripted(t, 4096)
	s := open()
	s.post(sendTo(1, 4096, "a/x"), sendTo(2, 2*coretest.ArenaSize, "a/x"), &wire.Reserve{ID: 3, Table: coretest.Table(2 * coretest.ArenaSize)})
	answers := received[*wire.Progress](s)
	require.Len(t, answers, 2)
	for _, answer := range answers {
		require.ErrorIs(t, answer.Error, wire.TooLarge)
		require.Regexp(t, "128 KiB.*64 KiB", answer.Error.Message)
	}
}

func TestNothingIsLentOnceASendWaitsForSpace(t *testing.T) {
	n, open := scripted(t, 1<<20)
	s := open()
	// Under one lock, so that the waiter's goroutine has hardly begun.
	s.post(sendTo(1, 64, "a/x"))
	waiter := open()
	n.Do(func() {
		require.NoError(t, waiter.session.HandleLocked(sendTo(1, coretest.ArenaSize, "a/y")))
		require.NoError(t, s.session.HandleLocked(&wire.Commit{ID: 1}))
	})
	require.Empty(t, received[*wire.Lend](s), "no recall would follow this lease")
}

func TestPeersEmptyTensorMustLieInNoSegment(t *testing.T) {
	n, _ := scripted(t, 4096)
	peer := n.PeerUp(&wire.PeerHello{Name: "b", Link: 1}, new(coretest.Box), nil, nil)
	places := wire.Places(nil).Resize(1)
	places.Set(0, 7, 0)
	ship := &wire.Ship{Channel: "x", Pass: wire.Delivery{ID: 1, Table: coretest.Table(0), Places: places}}
	require.ErrorIs(t, n.FromPeer(peer, ship), wire.Invalid)
}

func TestOneClientsWaitingSendsLeaveRoomForTheOthers(t *testing.T) {
	_, open := scripted(t, 4096)
	stalled, other := open(), open()
	metadata, err := wire.EncodeMetadata(map[string]string{"note": strings.Repeat("x", 8<<20)})
	require.NoError(t, err)
	heavy := func(id uint64, to string) *wire.Send {
		f := sendTo(id, 4096, to)
		f.Passes[0].Metadata = metadata
		return f
	}
	for id := range uint64(33) {
		stalled.post(heavy(id+1, "a/unread"))
	}
	refused := received[*wire.Progress](stalled)
	require.Len(t, refused, 33-1-7)
	require.Contains(t, refused[0].Error.Message, "client has 7 passes waiting")
	other.post(heavy(1, "a/read"))
	require.Len(t, other.reserved(), 1)

	stalled.post(&wire.Cancel{ID: 2}, heavy(40, "a/unread"))
	require.Len(t, received[*wire.Progress](stalled), len(refused)+1, "only the cancelled one is answered")
}
