package runners

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	firstBackoff = time.Second
	maxBackoff   = time.Minute
)

// slot is one runner, across the restarts of its process.
type slot struct {
	name    string
	group   *group
	graph   string
	nodes   []string
	service *proc.Service
	output  *output

	ready    bool      // its current process has been
	active   time.Time // when that one started, or last served or waited for weights
	failure  failure
	due      time.Time // when its next process starts
	restarts int
	outdated bool
	stopped  time.Time
}

type failure struct{ status, reason string }

func (m *Manager) start(g *group, graph string, nodes []string, now time.Time) {
	path, err := proc.Find(g.Command[0], g.Dir)
	if err != nil {
		m.rest(g, failure{wire.RunnerRejected, err.Error()}, now)
		return
	}
	g.started++
	s := &slot{name: fmt.Sprint(g.Name, "#", g.started), group: g, graph: graph, nodes: nodes, active: now}
	s.output = &output{log: m.Log.With("runner", s.name), filter: m.Jobs.AddFilter(s.name)}
	s.output.log.Info("starting a runner")
	spec := proc.Spec{Path: path, Args: g.Command[1:], Dir: g.Dir, Env: s.environ(m),
		Stdout: s.output, Stderr: s.output, Tree: true}
	s.service = proc.Run(s.name, spec, m.probe(s), m.events)
	g.slots, m.slots[s.name] = append(g.slots, s), s
}

func (s *slot) stop(signal syscall.Signal, now time.Time) {
	s.stopped = now
	s.service.Stop(signal)
}

func (m *Manager) handleEvent(s *slot, e proc.Event, now time.Time) {
	g, wasReady := s.group, s.ready
	s.ready, s.active = e.Kind == proc.Ready, now.Add(e.Delay)
	if s.ready {
		s.failure, g.failure = failure{}, failure{}
		g.backoff = nil
		return
	} else if e.Kind == proc.Ended {
		delete(m.slots, s.name)
		m.Jobs.RemoveFilter(s.name)
		g.slots = slices.DeleteFunc(g.slots, func(other *slot) bool { return other == s })
	}
	last := s.output.last()
	enlisted, rejection := m.Jobs.RunnerEnded(g.Name, s.name) // perhaps too briefly for the probe
	wasReady = wasReady || enlisted
	if !s.stopped.IsZero() || s.outdated {
		return
	} else if e.Kind == proc.Ended && wasReady { // another starts if there is work, but not in a spin
		g.backOff(reviewEvery, now)
		if e.Exit.Status == 0 {
			return
		}
	}
	s.failure = failure{wire.RunnerFailed, e.Exit.String() + last}
	if rejection != "" {
		s.failure = failure{wire.RunnerRejected, rejection}
	} else if e.Err != nil {
		s.failure = failure{wire.RunnerRejected, e.Err.Error()}
	} else if e.Exit.Status == 0 {
		s.failure.reason = "it ended without serving" + last
	}
	s.restarts, s.due = s.restarts+1, now.Add(e.Delay)
	if !wasReady {
		m.rest(g, s.failure, now)
	} else {
		m.warn(s.name, s.failure)
	}
}

// rest has a group refuse jobs for a while, so that they go elsewhere and do not wait for it.
func (m *Manager) rest(g *group, why failure, now time.Time) {
	g.backOff(firstBackoff, now)
	g.failure = why
	m.Jobs.SetTrouble(g.Name, fmt.Sprintf("its runner %s cannot be started: %s", g.Name, why.reason))
	m.warn(g.Name, why)
}

func (m *Manager) warn(name string, why failure) {
	m.Log.Warn("a runner has failed", "runner", name, "status", why.status, "cause", why.reason)
	m.Events.Note(wire.KindDiagnosticWarningRaised, events.Say(why.reason, "runner", name, "status", why.status))
}

// Status describes every configured runner: each process, or else the spec.
func (m *Manager) Status() (all []wire.RunnerStatus) {
	m.mu.Lock()
	defer m.mu.Unlock()
	activities, downloads := m.Jobs.Activities(), m.Downloads()
	for _, g := range m.groups {
		profile := g.profile()
		base := wire.RunnerStatus{Name: g.Name, Status: wire.RunnerSpare, Channel: g.Channel, Graph: g.Graph,
			Labels: profile.Labels, MandatoryLabels: profile.Mandatory}
		for _, s := range g.slots {
			r := base
			r.Name, r.Graph = s.name, s.graph
			r.Active, r.Restarts = activities[s.name].Jobs, s.restarts
			r.Status, r.Reason = wire.RunnerStarting, s.failure.reason
			if _, enlisted := activities[s.name]; enlisted || s.ready && s.graph != "" {
				r.Status = wire.RunnerRunning
			} else if time.Now().Before(s.due) {
				r.Status = s.failure.status
			}
			if s.graph == "" {
				r.Limit = g.Concurrency
			}
			for _, d := range downloads {
				if slices.Contains(d.Runners, m.Worker+"/"+s.name) {
					r.Status = wire.RunnerDownloading
					r.DoneBytes += d.DoneBytes
					r.TotalBytes += d.TotalBytes
				}
			}
			all = append(all, r)
		}
		if g.failure != (failure{}) {
			base.Status, base.Reason = g.failure.status, g.failure.reason
		}
		if g.configured() && len(g.slots) == 0 {
			all = append(all, base)
		}
	}
	return all
}
