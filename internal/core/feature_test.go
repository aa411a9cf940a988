package core_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// mailbox is a whole feature, which the core and the wire know nothing about. A client stores a pass in
// it by enclosing a store frame, and the pass then waits in the channel "mailbox". Any client may
// send an awaitOutcome frame, which is answered with the outcome of the next stored pass to end.
type mailbox struct {
	core.Base
	c       *core.Core
	waiters []*core.Wait
	history []string
}

type store struct {
	wire.Extension
	Subject string
}

type awaitOutcome struct {
	wire.Extension
	ID uint64
}

func init() {
	wire.Register[store](240)
	wire.Register[awaitOutcome](241)
}

func (m *mailbox) Route(pass core.Outgoing) (core.Target, error) {
	frame, ours := pass.Enclosed.(*store)
	if !ours {
		return core.Target{}, nil
	}
	enqueue := func(r *core.Route) {
		entry := m.c.Channels.Enqueue("mailbox", r.TakeTensors(), r.TTL(), &letter{m, r, frame.Subject})
		r.OnCancel = entry.Withdraw
		r.Accept()
	}
	lane := core.Lane{Address: wire.Address{Worker: m.c.Name, Name: "mailbox"}, Kind: "mailbox"}
	return core.Target{Lane: lane, Destination: enqueue}, nil
}

func (m *mailbox) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	request, ours := frame.(*awaitOutcome)
	if !ours {
		return false, nil
	}
	w := new(core.Wait)
	if from.BeginWait(w, request.ID) {
		m.waiters = append(m.waiters, w)
		w.OnCancel = func() wire.Error { return wire.Errorf(wire.Cancelled, "no letter has ended") }
		w.OnEnd = func() { m.waiters = slices.DeleteFunc(m.waiters, func(other *core.Wait) bool { return other == w }) }
	}
	return true, nil
}

// letter is the core.EntryOwner of a stored pass.
type letter struct {
	m       *mailbox
	route   *core.Route
	subject string
}

func (l *letter) Delivered(to *core.Endpoint) {
	l.m.history = append(l.m.history, l.subject+" went to "+to.Name)
}

func (l *letter) Returned(by *core.Endpoint, abandoned bool) wire.Error {
	if abandoned {
		return wire.Errorf(wire.Lost, "%s died with %s", by.Name, l.subject)
	}
	return wire.Error{}
}

func (l *letter) Finished(_ *core.Entry, failure wire.Error) {
	l.route.Settle(failure)
	for _, w := range slices.Clone(l.m.waiters) {
		w.End()
		w.From.Tell(&wire.Reply{ID: w.ID, Body: []byte(l.subject), Error: failure})
	}
}

func stored(subject string, number int) wire.Pass {
	p := pass("", number, kib)
	p.Enclosed = wire.Append(nil, &store{Subject: subject})
	return p
}

func TestAFeatureNeedsNoChangeOutsideItsOwnFile(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		m := core.Add(a.Core, &mailbox{c: a.Core})
		sender, reader, watcher := a.Client("sender"), a.Client("reader"), a.Client("watcher")

		outcome := watcher.Call(&awaitOutcome{})
		sent := sender.Send(stored("the first", 1))
		reader.Recv("mailbox", 1).End(wire.Requeue)
		require.ErrorIs(s, outcome.Err(), coretest.ErrWaiting)
		sender.Consume("mailbox", 1)
		require.NoError(s, sent.Done())
		require.NoError(s, outcome.Err())
		require.Equal(s, "the first", string(outcome.Reply.Body))
		require.Equal(s, []string{"the first went to client reader", "the first went to client sender"}, m.history)

		// The feature gets the core's gates, cancels, deaths and drain without asking.
		a.SetChannelLimit(kib)
		sent, outcome = sender.Send(stored("the second", 2)), watcher.Call(&awaitOutcome{})
		require.ErrorIs(s, sender.TrySend(stored("one too many", 3)), wire.Full)
		reader.Recv("mailbox", 2)
		reader.Die()
		requireError(s, sent.Done(), wire.Lost, "client reader died with the second")
		require.ErrorIs(s, outcome.Err(), wire.Lost)

		require.ErrorIs(s, sender.Send(stored("the third", 3)).Cancel(), wire.Cancelled)
		require.EqualError(s, watcher.Call(&awaitOutcome{}).Cancel(), "no letter has ended")
		watcher.Call(&awaitOutcome{})
		watcher.Die()
		require.Empty(s, m.waiters)

		a.Drain()
		require.ErrorIs(s, sender.Start(stored("too late", 4)).Err(), wire.Unavailable)
		sender.Die()
		a.RequireEmpty(s)
	})
}

func TestAWorkerWithoutAFeatureRefusesItsFrames(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		require.ErrorIs(s, a.Client("sender").Start(stored("a letter", 1)).Err(), wire.Invalid)
		require.ErrorIs(s, a.Handle(a.Open("watcher", new(coretest.Box), false), &awaitOutcome{ID: 1}), wire.Invalid)
		s.RequireIdle()
	})
}
