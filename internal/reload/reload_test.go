package reload_test

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/reload"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// reloader is a worker whose reloads each wait for their report.
type reloader struct {
	*coretest.Worker
	s       *coretest.Script
	reports chan wire.ReloadReport
	asked   chan string
}

func newReloader(s *coretest.Script, name string) *reloader {
	r := &reloader{s.Worker(name), s, make(chan wire.ReloadReport), make(chan string, 100)}
	core.Add(r.Core, reload.New(r.Core, func(ctx context.Context, drain bool, timeout time.Duration) (report wire.ReloadReport) {
		r.asked <- fmt.Sprint(drain, timeout)
		select {
		case report = <-r.reports:
		case <-ctx.Done():
		}
		return report
	}))
	return r
}

func (r *reloader) finish(version int) {
	r.reports <- wire.ReloadReport{OK: true, Version: version}
	r.s.Settle()
}

func linked(s *coretest.Script) (a, b *reloader) {
	a, b = newReloader(s, "a"), newReloader(s, "b")
	s.Link(a.Worker, b.Worker)
	return a, b
}

func TestAReloadGoesToTheNamedWorkerWhichServesMeanwhile(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		operator := a.Client("operator")
		call := operator.Call(&wire.Reload{Worker: "b", Drain: true, Timeout: 5e6})
		require.Equal(s, "true 5s", <-b.asked)
		require.Empty(s, a.asked)
		operator.Send(coretest.Pass("b/x", 1, 8))
		b.Client("reader").Consume("x", 1)
		require.ErrorIs(s, call.Err(), coretest.ErrWaiting)

		b.finish(2)
		var report wire.ReloadReport
		require.NoError(s, json.Unmarshal(call.Reply.Body, &report))
		require.Equal(s, wire.ReloadReport{OK: true, Version: 2}, report)
	})
}

func TestTheReloadsThatOneClientHasWaitingAreLimited(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := newReloader(s, "a")
		ask := func(c *coretest.Client) error { return c.Call(&wire.Reload{Worker: "a"}).Err() }
		eager := a.Client("eager")
		for range 16 {
			require.ErrorIs(s, ask(eager), coretest.ErrWaiting)
		}
		require.ErrorIs(s, ask(eager), wire.Busy)
		a.finish(2)
		require.ErrorIs(s, ask(eager), coretest.ErrWaiting)
		require.EqualError(s, ask(eager), `worker "a" has 16 reloads waiting for client eager`)
		require.ErrorIs(s, ask(a.Client("other")), coretest.ErrWaiting)
	})
}

func TestEachOutcomeOfReloadingAPeer(t *testing.T) {
	for name, c := range map[string]struct {
		worker string
		then   func(b *reloader, stop func())
		want   error
	}{
		"it reports":          {"b", func(b *reloader, _ func()) { b.finish(2) }, nil},
		"it is lost":          {"b", func(b *reloader, _ func()) { b.Kill() }, wire.Lost},
		"the asker stops":     {"b", func(_ *reloader, stop func()) { stop() }, wire.Closed},
		"it is not running":   {"c", func(*reloader, func()) {}, wire.Unreachable},
		"its name is invalid": {"b/c", func(*reloader, func()) {}, wire.Invalid},
	} {
		t.Run(name, func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) {
				a, b := linked(s)
				ctx, stop := context.WithCancel(s.Context())
				defer stop()
				var report wire.ReloadReport
				err := coretest.ErrWaiting
				go func() { report, err = reload.Peer(ctx, a.Core, wire.Reload{Worker: c.worker}) }()
				s.Settle()
				c.then(b, stop)
				s.Settle()
				require.ErrorIs(s, err, c.want)
				require.Equal(s, c.want == nil, report.OK)
				s.RequireIdle()
			})
		})
	}
}
