// Package runners starts the runners of a worker's configuration when there is
// work for them, and stops them when there is none. Each process is a
// proc.Service, which restarts it.
//
// A command comes only from Configure. Nothing that a client or a peer sends can
// name one, or add to its arguments.
package runners

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	reviewEvery = 100 * time.Millisecond
	// killAfter is how long a process has after SIGTERM, and to let go of a job that was cancelled by force.
	killAfter = 2 * time.Second
)

// Config configures a Manager.
type Config struct {
	Worker      string
	Env         []string // of every runner
	Jobs        *jobs.Feature
	PlacedNodes func() []label.PlacedNode
	Downloads   func() []wire.DownloadStatus
	Wake        chan struct{} // has room for one value, from jobs.Config.Wake or from Configure
	// Profile returns the worker's own labels.
	Profile func() label.Profile
	Log     *slog.Logger
	Events  *events.Hub
}

// Manager keeps a worker's runners.
type Manager struct {
	Config
	events chan proc.Event

	mu     sync.Mutex // taken before the core's lock
	groups []*group
	slots  map[string]*slot
}

// New returns a manager that has no runners.
func New(config Config) *Manager {
	return &Manager{Config: config, events: make(chan proc.Event), slots: make(map[string]*slot)}
}

// Configure replaces the specs, which have been checked. The processes of one
// that has changed or gone finish their jobs first.
func (m *Manager) Configure(specs []Spec) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, g := range m.groups {
		if !slices.ContainsFunc(specs, func(s Spec) bool { return reflect.DeepEqual(config.WithDefaults(s), g.Spec) }) {
			m.Jobs.RemoveGroup(g.Name)
			for _, s := range g.slots {
				s.outdated = true
			}
			*g = group{Spec: Spec{Name: g.Name}, slots: g.slots, started: g.started}
		}
	}
	for _, spec := range specs {
		i := slices.IndexFunc(m.groups, func(g *group) bool { return g.Name == spec.Name })
		if i < 0 {
			i, m.groups = len(m.groups), append(m.groups, new(group))
		}
		if g := m.groups[i]; !g.configured() {
			g.Spec = config.WithDefaults(spec)
			if g.Channel == "" {
				continue
			} else if err := m.Jobs.AddGroup(jobs.Group{
				Name: g.Name, Channel: g.Channel, Profile: g.profile(), Concurrency: g.Concurrency, Max: g.Max,
			}); err != nil {
				return err
			}
		}
	}
	wait.Wake(m.Wake)
	return nil
}

// Run keeps the runners until ctx ends, and returns once they all have.
func (m *Manager) Run(ctx context.Context) {
	for done := ctx.Done(); ; {
		m.mu.Lock()
		m.review(time.Now(), ctx.Err() != nil)
		left, waiting := len(m.slots), slices.ContainsFunc(m.groups, (*group).needsReview)
		m.mu.Unlock()
		if ctx.Err() != nil && left == 0 {
			return
		}
		var later <-chan time.Time
		if waiting {
			later = time.After(reviewEvery)
		}
		select {
		case e := <-m.events:
			m.mu.Lock()
			m.handleEvent(m.slots[e.Name], e, time.Now())
			m.mu.Unlock()
		case <-done:
			done = nil
		case <-m.Wake:
		case <-later:
		}
	}
}

func (m *Manager) review(now time.Time, closing bool) {
	activities := m.Jobs.Activities()
	for _, s := range m.slots {
		_, enlisted := activities[s.name]
		if enlisted || s.graph != "" && s.ready || m.downloading(s) {
			s.active = now
		}
		switch {
		case !s.stopped.IsZero():
			if now.Sub(s.stopped) >= killAfter {
				s.service.Stop(syscall.SIGKILL)
			}
		case activities[s.name].Halted >= killAfter:
			m.Log.Warn("killing a runner that keeps a job which was given up", "runner", s.name)
			m.Jobs.DismissStuck(s.name)
			s.stop(syscall.SIGKILL, now)
		case closing, s.outdated && !enlisted && !m.inRequest(s):
			s.stop(syscall.SIGTERM, now)
		case s.outdated:
		case s.ready && now.Sub(s.active) >= killAfter:
			m.warn(s.name, failure{wire.RunnerFailed, "it has stopped serving, and has not ended"})
			s.stop(syscall.SIGTERM, now)
		case now.Sub(s.active) >= s.group.StartTimeout:
			why := fmt.Sprintf("it did not serve within its start-timeout of %v", s.group.StartTimeout)
			m.rest(s.group, failure{wire.RunnerFailed, why}, now)
			s.stop(syscall.SIGTERM, now)
		}
	}
	if closing {
		return
	}
	for _, g := range m.groups {
		if !g.resting.IsZero() && now.After(g.resting) {
			g.resting = time.Time{}
			m.Jobs.SetTrouble(g.Name, "")
		}
		if g.Channel != "" {
			m.scale(g, activities, now)
		}
	}
	m.startGraphRunners(now)
}

// Posts returns where the configured runners let a graph's nodes be placed.
func (m *Manager) Posts() (posts []label.Post) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, g := range m.groups {
		if len(g.Nodes) > 0 {
			posts = append(posts, g.post(m.Profile()))
		}
	}
	return posts
}
