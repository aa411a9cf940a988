package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxNotice    = 1 << 28
	profileEvery = 10 * time.Minute
	measureEvery = time.Minute // a link's figures; one that comes or goes is reported at once

	// maxHelloLabels keeps a greeting within the little that a coordinator takes before it admits a worker,
	// however JSON spells the labels. More come with the first report, which is what graphs are placed by.
	maxHelloLabels = 1024 // bytes
)

// session is a connection to a coordinator that has admitted the worker.
type session struct {
	*Member
	coordinator string
	lines       *trust.Lines
	ended       chan struct{}

	calls sync.Map // of numbers to chan error
}

// connect tries each coordinator once, from a random one.
func (m *Member) connect() (*session, error) {
	var failures []error
	for _, i := range rand.Perm(len(m.credential.Coordinators)) {
		address := m.credential.Coordinators[i]
		s, err := m.greet(address)
		if err == nil {
			return s, nil
		}
		err = fmt.Errorf("coordinator %s: %w", address, err)
		if isFinal(err) {
			return nil, err
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// greet says nothing until the other side has proved that it has the pool's key.
func (m *Member) greet(address string) (*session, error) {
	conn, err := trust.Dial(m.closing, address, m.Identity.Config(trust.Only(m.credential.PoolKey), state.Protocol))
	if err != nil {
		return nil, err
	}
	s := &session{Member: m, coordinator: address, lines: trust.NewLines(conn, maxNotice), ended: make(chan struct{})}
	hello := state.Hello{
		Version: wire.ThisBuild.Version, MinVersion: wire.ThisBuild.MinVersion,
		Name: m.config.Name, Secret: m.secret, Curve: m.CurvePublic,
		Address: m.address, Life: m.config.Life, Beat: m.host.Beat(), Profile: describeHost(m.profile),
	}
	if len(strings.Join(hello.Beat.Labels, `","`)) > maxHelloLabels {
		hello.Beat.Labels = nil
	}
	stop := context.AfterFunc(m.closing, s.lines.Close)
	var first state.Notice
	err = s.lines.Exchange(hello, m.config.Silence, &first, joinTimeout)
	if err == nil {
		err = wire.CheckBuild(fmt.Sprintf("worker %q", m.config.Name), "the coordinator", first.Build())
	}
	if err == nil && first.Refusal != nil {
		err = *first.Refusal
	}
	stop()
	if err == nil {
		m.session.Store(s)
		m.secret = nil
	}
	if err := cmp.Or(err, m.closing.Err()); err != nil {
		m.session.CompareAndSwap(s, nil)
		close(s.ended) // a Call may have found it
		s.lines.Close()
		return nil, err
	}
	m.update(&first, true)
	return s, nil
}

func (s *session) serve() error {
	var reporting sync.WaitGroup
	reporting.Go(s.report)
	defer func() {
		s.session.Store(nil)
		close(s.ended)
		s.lines.Close()
		reporting.Wait()
	}()
	for {
		var n state.Notice
		if err := s.lines.Receive(&n, s.config.Silence); err != nil {
			return err
		} else if n.Refusal != nil {
			return *n.Refusal
		}
		s.update(&n, false)
		if call, ok := s.calls.Load(n.Call); ok && n.Error != nil {
			call.(chan error) <- *n.Error
		} else if ok {
			call.(chan error) <- nil
		}
	}
}

// report sends heartbeats, each with what has changed.
func (s *session) report() {
	beat := time.NewTicker(state.BeatEvery)
	defer beat.Stop()
	var runners []state.Runner
	var posts []label.Post
	var serving []uint64
	var labels []string
	var edges []state.Edge
	var applied *state.AppliedSettings
	alike := func(a, b state.Edge) bool {
		return a.From == b.From && (a.BytesPerSecond == 0) == (b.BytesPerSecond == 0)
	}
	profiled, measured := time.Now(), time.Time{}
	for first := true; ; first = false {
		var r state.Report
		// The settings are read first, so that the labels of this report are at least as new as they are.
		if now := s.applied.Load(); now != applied {
			applied = now
			r.Settings = now
		}
		r.Beat = new(s.host.Beat())
		relabelled := !slices.Equal(r.Beat.Labels, labels)
		if now := s.host.Posts(); relabelled || !slices.EqualFunc(now, posts, state.SamePost) {
			posts, labels = now, r.Beat.Labels
			r.Posts = now
		}
		if now := s.host.Serving(); !slices.Equal(now, serving) {
			serving = now
			r.Serving = &now
		}
		if now := s.host.Runners(); first || !slices.Equal(now, runners) {
			runners = now
			r.Runners = new(append([]state.Runner{}, now...))
		}
		if now := s.host.Edges(); time.Since(measured) > measureEvery || !slices.EqualFunc(now, edges, alike) {
			edges, measured = now, time.Now()
			r.Edges = new(append([]state.Edge{}, now...))
		}
		if time.Since(profiled) > profileEvery {
			profiled = time.Now()
			r.Profile = new(describeHost(s.profile))
		}
		if s.lines.Send(r, s.config.Silence) != nil {
			s.lines.Close()
			return
		}
		select {
		case <-beat.C:
		case <-s.ended:
			return
		case <-s.closing.Done():
			return
		}
	}
}

// Call has the coordinator carry out a Deploy or an Undeploy, or record Tasks. The view shows it when this returns.
func (m *Member) Call(r state.Report) error {
	s := m.session.Load()
	lost := wire.Errorf(wire.Unreachable,
		"worker %q has no coordinator, which a pool needs to deploy or remove a graph", m.config.Name)
	if s == nil {
		return lost
	}
	answer := make(chan error, 1)
	r.Call = rand.Uint64() | 1
	s.calls.Store(r.Call, answer)
	defer s.calls.Delete(r.Call)
	if s.lines.Send(r, m.config.Silence) != nil {
		return lost
	}
	select {
	case err := <-answer:
		return err
	case <-s.ended:
		return lost
	}
}
