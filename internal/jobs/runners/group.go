package runners

import (
	"context"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Spec is a command that a worker may start.
type Spec = config.Runner

// group is the processes of one Spec. One whose spec has gone has only its name.
type group struct {
	Spec
	slots   []*slot
	started int // so that no name is used twice

	needed  time.Time                   // when all its processes last were
	failure failure                     // of the last that could not be started
	backoff *backoff.ExponentialBackOff // nil until a process fails or ends, and again once one is ready
	resting time.Time                   // until when no other is
}

func (g *group) configured() bool { return len(g.Command) > 0 }

func (g *group) needsReview() bool { return len(g.slots)+len(g.Nodes) > 0 || !g.resting.IsZero() }

func (g *group) mayStart() bool { return len(g.slots) < g.Max && g.resting.IsZero() }

// backOff keeps the group from starting a process for twice as long as the last time, and at least for shortest.
func (g *group) backOff(shortest time.Duration, now time.Time) {
	var delay time.Duration
	if g.backoff != nil {
		delay = g.backoff.NextBackOff()
	}
	if delay < shortest {
		g.backoff = &backoff.ExponentialBackOff{InitialInterval: shortest, Multiplier: 2, MaxInterval: maxBackoff}
		delay = g.backoff.NextBackOff()
	}
	g.resting = now.Add(delay)
}

func (g *group) live() []*slot {
	return slices.DeleteFunc(slices.Clone(g.slots), func(s *slot) bool { return s.outdated || !s.stopped.IsZero() })
}

// scale keeps as many processes as a group's jobs need.
func (m *Manager) scale(g *group, activities map[string]jobs.Activity, now time.Time) {
	jobs, live := m.Jobs.JobsOf(g.Name), g.live()
	spare := len(live) - max((jobs+g.Concurrency-1)/g.Concurrency, g.Min)
	if spare <= 0 {
		g.needed = now
	}
	for ; spare < 0 && g.mayStart(); spare++ {
		m.start(g, "", nil, now)
	}
	for _, s := range slices.Backward(live) {
		activity, enlisted := activities[s.name]
		if !enlisted {
			activity.Idle = now.Sub(g.needed)
		}
		if spare > 0 && activity.Idle >= g.Idle && m.Jobs.DismissIdle(s.name) {
			m.Log.Info("stopping an idle runner", "runner", s.name)
			s.stop(syscall.SIGTERM, now)
			spare--
		}
	}
}

// startGraphRunners gives each node that is placed here, and has no runner, to the first group that fits it.
func (m *Manager) startGraphRunners(now time.Time) {
	if !slices.ContainsFunc(m.groups, func(g *group) bool { return len(g.Nodes) > 0 }) {
		return
	}
	type vacancy struct {
		group *group
		graph string
	}
	vacancies, wanted, own := make(map[vacancy][]string), make(map[*slot]bool), m.Profile()
	for _, n := range m.PlacedNodes() {
		covered := n.Running
		for _, s := range m.slots {
			if s.graph == n.Graph && slices.Contains(s.nodes, n.Node) {
				covered, wanted[s] = true, true
			}
		}
		i := slices.IndexFunc(m.groups, func(g *group) bool { return len(g.Nodes) > 0 && n.Suits(g.post(own)) })
		if i >= 0 && !covered {
			at := vacancy{m.groups[i], n.Graph}
			vacancies[at] = append(vacancies[at], n.Node)
		}
	}
	for _, s := range m.slots {
		if s.graph != "" && !wanted[s] && s.stopped.IsZero() {
			s.stop(syscall.SIGTERM, now)
		}
	}
	for at, nodes := range vacancies {
		if at.group.mayStart() {
			m.start(at.group, at.graph, nodes, now)
		}
	}
}

// probe returns the function that says when each process of a slot has begun to serve. The worker
// may not yet have seen the EOF of the process before, whose enlistment must not count again.
func (m *Manager) probe(s *slot) func(context.Context, int) bool {
	var counted uint64
	return func(context.Context, int) bool {
		if s.graph != "" {
			return m.servesNodes(s)
		}
		enlistment := m.Jobs.Activities()[s.name].Enlistment
		if enlistment <= counted {
			return false
		}
		counted = enlistment
		return true
	}
}

func (m *Manager) servesNodes(s *slot) bool {
	return slices.ContainsFunc(m.PlacedNodes(), func(n label.PlacedNode) bool {
		return n.Running && n.Graph == s.graph && slices.Contains(s.nodes, n.Node)
	})
}

func (m *Manager) inRequest(s *slot) bool {
	return s.graph != "" && slices.ContainsFunc(m.PlacedNodes(), func(n label.PlacedNode) bool {
		return n.Graph == s.graph && n.Busy
	})
}

func (m *Manager) downloading(s *slot) bool {
	return slices.ContainsFunc(m.Downloads(), func(d wire.DownloadStatus) bool {
		return slices.Contains(d.Runners, m.Worker+"/"+s.name)
	})
}

func (s *slot) environ(m *Manager) []string {
	env := []string{"TENSORFERRY_WORKER=" + m.Worker, "TENSORFERRY_RUNNER=" + m.Worker + "/" + s.name}
	if s.graph != "" {
		env = append(env, "TENSORFERRY_GRAPH="+s.graph, "TENSORFERRY_NODES="+strings.Join(s.nodes, ","))
	}
	return slices.Concat(m.Env, s.group.Env, env)
}

func (g *group) profile() label.Profile {
	return label.Profile{}.With(label.Profile{Labels: g.Labels, Mandatory: g.MandatoryLabels})
}

func (g *group) post(worker label.Profile) label.Post {
	return label.Post{Profile: worker.With(g.profile()), Graph: g.Graph, Nodes: g.Nodes}
}
