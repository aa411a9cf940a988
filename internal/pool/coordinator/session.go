package coordinator

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxReport   = 128 << 20 // bytes: the labels of all the runners that a worker may have, encoded
	maxHello    = 16 << 10
	maxFailures = 20 // joins of one address in a minute
)

// session is a connection to a worker that has been admitted.
type session struct {
	*Coordinator
	lines         *trust.Lines
	name, id, via string

	sendingChanges sync.Mutex
	told           *state.State
}

func (c *Coordinator) serveWorker(_ context.Context, raw net.Conn, admitted func() bool) {
	ctx := c.life.Load()
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	anyKey := func([]byte) bool { return true } // the greeting decides
	conn := tls.Server(raw, c.identity.Config(anyKey, state.Protocol))
	s := &session{Coordinator: c, id: rand.Text()[:12], via: ctx.id, told: new(state.State)}
	s.lines = trust.NewLines(conn, maxHello)
	_ = raw.SetDeadline(time.Now().Add(trust.HandshakeTimeout))
	var hello state.Hello
	if s.lines.Receive(&hello, trust.HandshakeTimeout) != nil {
		return
	}
	from, _, _ := net.SplitHostPort(raw.RemoteAddr().String())
	if err := s.admit(ctx, &hello, trust.KeyOf(conn.ConnectionState()), from); err != nil {
		c.config.Log.Warn("refused a worker", "name", fmt.Sprintf("%.64s", hello.Name), "from", from, "cause", err)
		s.refuse(err)
		return
	}
	admitted() // if it has just been closed, serve notices
	c.config.Log.Info("a worker has connected", "name", s.name, "address", hello.Address)
	s.lines = trust.NewLines(conn, maxReport) // the worker says no more until it is answered
	s.serve(ctx, &hello.Beat)
}

func (s *session) admit(ctx context.Context, h *state.Hello, key []byte, from string) error {
	if err := wire.CheckBuild("the coordinator", fmt.Sprintf("worker %.64q", h.Name), h.Build()); err != nil {
		return err
	} else if err := wire.CheckWorkerName(h.Name); err != nil {
		return err
	} else if !trust.Dialable(h.Address) || len(h.Curve) != 40 {
		return wire.Errorf(wire.Invalid, "its address or its key is malformed")
	}
	s.name = h.Name
	pool, _ := s.log.current()
	w := pool.Workers[h.Name]
	if (w == nil || !bytes.Equal(w.Key, key)) && s.failures.Add(from, 0, time.Now()) >= maxFailures {
		return wire.Errorf(wire.Full, "%d joins from %s have failed within a minute, which is the limit",
			maxFailures, from)
	}
	err := s.append(ctx, func(pool *state.State) ([]state.Event, error) {
		return pool.Admit(h, key, s.id, s.via, time.Now())
	})
	if errors.Is(err, wire.Rejected) {
		s.failures.Add(from, 1, time.Now())
	}
	return err
}

func (s *session) append(ctx context.Context, decide command) error {
	return s.log.append(ctx, "worker "+s.name, decide)
}

func (s *session) refuse(why error) {
	notice := state.Notice{Version: wire.ThisBuild.Version, Refusal: new(wire.AsError(why))}
	if errors.As(why, new(wire.BuildError)) {
		notice.SetBuild(wire.ThisBuild) // so that the worker comes to the same answer
	}
	_ = s.lines.Send(notice, time.Second)
}

func (s *session) serve(ctx context.Context, first *state.Beat) {
	sending, stopSending := context.WithCancel(ctx)
	var sender sync.WaitGroup
	sender.Go(func() { s.sendNotices(sending) })
	s.beats.Store(s.id, first)
	end, cause := s.receiveReports(ctx)
	s.beats.Delete(s.id)
	stopSending()
	s.lines.Close()
	sender.Wait()
	if ctx.Err() != nil {
		return // it is this coordinator that is leaving, or has lost etcd
	}
	s.config.Log.Info("a worker is gone", "name", s.name, "state", end, "cause", cause)
	for ctx.Err() == nil {
		err := s.append(ctx, func(pool *state.State) ([]state.Event, error) {
			if w := pool.Workers[s.name]; w == nil || w.Session != s.id {
				return nil, nil
			}
			return []state.Event{state.WorkerStateChanged{Name: s.name, Session: s.id, State: end}}, nil
		})
		if err == nil {
			return
		}
		s.warn(ctx, err)
		wait.Sleep(ctx, time.Second)
	}
}

// receiveReports takes reports, and returns the state in which the worker has gone.
func (s *session) receiveReports(ctx context.Context) (string, error) {
	for {
		var r state.Report
		if err := s.lines.Receive(&r, s.config.Silence); err != nil {
			return state.Lost, err
		} else if r.Leaving {
			return state.Left, nil
		} else if r.Beat != nil {
			s.beats.Store(s.id, r.Beat)
		}
		decide := func(pool *state.State) ([]state.Event, error) { return pool.HandleReport(s.name, s.id, &r), nil }
		if pool, _ := s.log.current(); len(pool.HandleReport(s.name, s.id, &r)) > 0 {
			if err := s.append(ctx, decide); err != nil {
				return state.Lost, err // it says everything again when it reconnects
			}
		}
		if r.Call != 0 {
			answer := state.Notice{Call: r.Call}
			if err := s.append(ctx, commandOf(s.name, &r)); err != nil {
				answer.Error = new(wire.AsError(err))
			}
			_, _ = s.sendChanges() // the change comes before the answer
			_ = s.lines.Send(answer, s.config.Silence)
		}
	}
}

func commandOf(worker string, r *state.Report) command {
	if r.Tasks != nil {
		return func(state *state.State) ([]state.Event, error) { return state.Record(worker, r.Tasks) }
	} else if r.Deploy == nil {
		return func(state *state.State) ([]state.Event, error) { return state.Undeploy(r.Undeploy) }
	}
	g, err := spec.Compile("the graph file", r.Deploy)
	if err != nil {
		return func(*state.State) ([]state.Event, error) { return nil, wire.Errorf(wire.Invalid, "%v", err) }
	}
	return state.Deployment(g, worker, r.Replace, time.Now())
}

// sendNotices sends each change of the pool, and heartbeats in between.
func (s *session) sendNotices(ctx context.Context) {
	defer s.lines.Close()
	beat := time.NewTicker(state.BeatEvery)
	defer beat.Stop()
	changed, err := s.sendChanges()
	for err == nil {
		select {
		case <-ctx.Done():
			return
		case <-beat.C:
			err = s.lines.Send(json.RawMessage("{}"), s.config.Silence)
		case <-changed:
			wait.Sleep(ctx, 10*time.Millisecond) // when many join at once, one notice has several
			changed, err = s.sendChanges()
		}
	}
}

// sendChanges brings the worker up to date. It fails if the worker may no longer know the pool.
func (s *session) sendChanges() (changed <-chan struct{}, err error) {
	s.sendingChanges.Lock()
	defer s.sendingChanges.Unlock()
	state, changed := s.log.current()
	switch w := state.Workers[s.name]; {
	case w == nil:
		err = wire.Errorf(wire.Rejected, "the token that admitted worker %q has been revoked", s.name)
	case w.Session != s.id:
		err = wire.Errorf(wire.Rejected, "another process has connected as worker %q", s.name)
	case !w.Connected():
		return nil, errors.New("the leader has given it up, so it must connect again")
	}
	if err != nil {
		s.refuse(err)
		return nil, err
	}
	if notice := state.Changes(s.told, s.name); notice != nil {
		notice.SetBuild(wire.ThisBuild)
		err = s.lines.Send(notice, s.config.Silence)
	}
	s.told = state
	return changed, err
}
