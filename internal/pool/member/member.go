// Package member is a worker's membership of a pool: its credential, its session
// with a coordinator, and what it knows of the other members.
//
// What it knows stays as it is while no coordinator can be reached, so transfers
// between known peers go on.
package member

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Host is the worker. Each of its methods is called from one goroutine at a time.
type Host interface {
	Beat() state.Beat
	Posts() []label.Post
	Serving() []uint64
	Runners() []state.Runner
	Edges() []state.Edge
	// Changed is called after the view has changed.
	Changed(old, now *View)
	// ApplySettings puts the shared settings in force, and returns the keys that the worker's own override.
	// If it fails, it has changed nothing.
	ApplySettings(values map[string]string) (overridden []string, err error)
	// Expelled says that the pool refuses the worker for good.
	Expelled(why error)
}

// View is what a worker knows of its pool. It never changes.
type View struct {
	Index     uint64
	Workers   map[string]*state.Worker
	Instances map[string]*state.Instance // those that have this worker, or replace one that does
}

// Config configures a Member. It needs a Token, or a State that has a credential.
type Config struct {
	Name, Token, State string
	Life               string // as in state.Worker
	Silence            time.Duration
	Log                *slog.Logger
	Events             *events.Hub
}

// Member is a worker's membership.
type Member struct {
	// Identity, CurvePublic and CurveSecret are its keys.
	Identity                 *trust.Identity
	Key                      []byte
	CurvePublic, CurveSecret string

	config     Config
	dir        *statedir.Dir
	credential *credential
	secret     []byte
	view       atomic.Pointer[View]

	host    Host
	address string
	profile state.Profile
	closing context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	session atomic.Pointer[session] // nil while there is none
	lost    atomic.Uint64           // workers

	mismatch atomic.Pointer[wire.BuildError]

	settings    atomic.Pointer[state.Settings] // the latest that a coordinator has told of
	applied     atomic.Pointer[state.AppliedSettings]
	settingsDue chan struct{}
}

// Open reads or makes the worker's keys.
func Open(config Config) (_ *Member, err error) {
	m := &Member{config: config, settingsDue: make(chan struct{}, 1)}
	m.settings.Store(new(state.Settings))
	m.applied.Store(new(state.AppliedSettings))
	m.view.Store(new(View))
	m.closing, m.close = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			m.Close()
		}
	}()
	var token *state.Token
	if config.Token != "" {
		token, err = state.ParseToken(config.Token)
		if err != nil {
			return nil, err
		}
		m.secret = token.Secret
	}
	if config.State != "" {
		m.dir, err = statedir.Claim(config.State)
		if err != nil {
			return nil, err
		}
	}
	m.credential, err = loadCredential(m.dir, config.Name, token)
	if err != nil {
		return nil, err
	}
	m.Key = trust.Public(m.credential.Key)
	m.CurvePublic, m.CurveSecret = m.credential.CurvePublic, m.credential.CurveSecret
	m.Identity, err = trust.NewIdentity(m.credential.Key)
	return m, err
}

const (
	joinTimeout   = 15 * time.Second
	rejoinTimeout = 2 * time.Second
	redialEvery   = 250 * time.Millisecond
)

// Refused reports whether an error of Join is the pool's answer, and not the lack of one.
func Refused(err error) bool {
	return isFinal(err) || Incompatible(err) ||
		errors.Is(err, wire.Full) || errors.Is(err, wire.Busy) || errors.Is(err, trust.ErrWrongKey)
}

// Incompatible reports whether an error of Join is about a coordinator of a release that cannot work with this one.
func Incompatible(err error) bool { return errors.As(err, new(wire.BuildError)) }

// isFinal reports whether every coordinator would refuse the worker, now and later.
// That is not so for one of the wrong release, which may be replaced.
func isFinal(err error) bool {
	return !Incompatible(err) && (errors.Is(err, wire.Rejected) || errors.Is(err, wire.Invalid))
}

// Join connects to a coordinator, and keeps a session from then on. A worker that
// has been admitted before goes on without one, if none answers.
func (m *Member) Join(host Host, address string, device state.Profile) error {
	m.host, m.address, m.profile = host, address, device
	admitted := m.credential.Admitted
	timeout := joinTimeout
	if admitted {
		timeout = rejoinTimeout
	}
	s, err := m.connect()
	deadline := time.Now().Add(timeout)
	for err != nil && time.Now().Before(deadline) && (!Refused(err) || errors.Is(err, wire.Busy)) {
		time.Sleep(redialEvery)
		s, err = m.connect()
	}
	if err != nil && (!admitted || isFinal(err) || Incompatible(err)) {
		return err
	}
	m.applySettings() // before the worker serves, and before its first report offers it for graphs
	m.running.Go(m.followSettings)
	m.running.Go(func() { m.serveSessions(s, err) })
	return nil
}

// serveSessions serves one session after another.
func (m *Member) serveSessions(s *session, err error) {
	for {
		if s != nil {
			err = s.serve()
		}
		if m.closing.Err() != nil {
			return
		} else if !isFinal(err) {
			m.config.Log.Warn("lost the coordinator; transfers between known peers go on", "cause", err)
			why := wire.Errorf(wire.Unreachable, "no coordinator can be reached: %v", err)
			m.config.Events.Note(wire.KindNodeDegraded, events.Because(why))
		}
		s = nil
		for s == nil {
			if isFinal(err) {
				m.host.Expelled(err)
				return
			}
			if !wait.Sleep(m.closing, redialEvery) {
				return
			}
			s, err = m.connect()
			m.noteIncompatible(err)
		}
		m.config.Log.Info("reached a coordinator again", "coordinator", s.coordinator)
		m.config.Events.Note(wire.KindDiagnosticWarningCleared,
			events.Say("a coordinator is reached again", "coordinator", s.coordinator))
	}
}

// noteIncompatible keeps why the last attempt to connect met the wrong release, if it did, and logs that once.
func (m *Member) noteIncompatible(err error) {
	mismatch, found := errors.AsType[wire.BuildError](err)
	if !found {
		m.mismatch.Store(nil)
	} else if m.mismatch.Swap(&mismatch) == nil {
		m.config.Log.Error("cannot rejoin the pool; transfers between known peers go on", "cause", mismatch)
		m.config.Events.Note(wire.KindNodeDegraded, events.Because(mismatch))
	}
}

// Mismatch returns why the worker has no coordinator, if that is the coordinator's release.
func (m *Member) Mismatch() *wire.BuildError { return m.mismatch.Load() }

// PoolKey returns the public key of the pool's coordinators.
func (m *Member) PoolKey() []byte { return m.credential.PoolKey }

// View returns what the worker knows of the pool now.
func (m *Member) View() *View { return m.view.Load() }

// update applies a notice. The first of a session replaces all that was known.
func (m *Member) update(n *state.Notice, first bool) {
	if c := m.credential; len(n.Coordinators) > 0 && (!c.Admitted || !slices.Equal(n.Coordinators, c.Coordinators)) {
		c.Admitted, c.Coordinators = true, n.Coordinators
		if err := c.save(m.dir); err != nil {
			m.config.Log.Error("cannot store the credential", "cause", err)
		}
	}
	if first || n.Settings != nil {
		m.settings.Store(cmp.Or(n.Settings, new(state.Settings)))
		wait.Wake(m.settingsDue)
	}
	old := m.View()
	if n.Index == 0 {
		return
	}
	base := old
	if first {
		base = new(View)
	}
	now := &View{n.Index, merged(base.Workers, n.Workers), merged(base.Instances, n.Instances)}
	m.view.Store(now)
	for name, w := range n.Workers {
		if w != nil && w.State == state.Lost && old.Workers[name].Connected() {
			m.lost.Add(1)
			why := wire.Errorf(wire.Lost, "the pool has lost worker %q", name)
			m.config.Events.Note(wire.KindDiagnosticWarningRaised, events.Because(why, "peer", name))
		}
	}
	m.host.Changed(old, now)
}

func merged[V any](old, changes map[string]*V) map[string]*V {
	all := make(map[string]*V, len(old)+len(changes))
	maps.Copy(all, old)
	maps.Copy(all, changes)
	maps.DeleteFunc(all, func(_ string, value *V) bool { return value == nil })
	return all
}

// Status describes the membership, but for the links.
func (m *Member) Status() *wire.PoolStatus {
	view := m.View()
	status := &wire.PoolStatus{Members: []string{}, WorkersLost: m.lost.Load(), Pending: map[string][]string{}}
	if s := m.session.Load(); s != nil {
		status.Coordinator = s.coordinator
	}
	for _, name := range slices.Sorted(maps.Keys(view.Workers)) {
		if view.Workers[name].Connected() {
			status.Members = append(status.Members, name)
		}
	}
	for name, instance := range view.Instances {
		if waits := instance.Waits(view.Workers); waits != nil {
			status.Pending[name] = waits
		}
	}
	return status
}

// Close says goodbye to the coordinator.
func (m *Member) Close() {
	m.close() // first, so that greet sees this or has stored its session
	if s := m.session.Load(); s != nil {
		_ = s.lines.Send(state.Report{Leaving: true}, time.Second)
		time.AfterFunc(time.Second, s.lines.Close) // the coordinator closes first, or the goodbye could be lost
	}
	m.running.Wait()
	if m.dir != nil {
		m.dir.Release()
	}
}
