package state

import (
	"bytes"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// The methods here turn commands into events, or refuse them.

// Admit decides whether the holder of a key may have a session under the name that it gives.
func (s *State) Admit(h *Hello, key []byte, session, via string, now time.Time) ([]Event, error) {
	var events []Event
	if member := s.Workers[h.Name]; member == nil || !bytes.Equal(member.Key, key) {
		joined, err := s.join(h, key, now)
		if err != nil {
			return nil, err
		}
		events = append(events, joined)
	}
	connected := WorkerConnected{h.Name, session, via, h.Address, h.Beat.Software, h.Beat.Labels, h.Life, h.Version}
	return append(events, connected, ProfileUpdated{h.Name, h.Profile}), nil
}

func (s *State) join(h *Hello, key []byte, now time.Time) (Event, error) {
	refuse := func(format string, args ...any) (Event, error) {
		return nil, wire.Errorf(wire.Rejected, format, args...)
	}
	grant, err := s.Authenticate(h.Secret, now)
	namesake := s.Workers[h.Name]
	switch {
	case len(h.Secret) == 0:
		return refuse("the worker has no token, and no credential that the pool accepts; " +
			"it may have been revoked or replaced")
	case err != nil:
		return nil, err
	case grant.Role != RoleWorker:
		return refuse("token %s is not for workers; its role is %s", grant.ID, grant.Role)
	case !grant.Reusable && grant.Used >= grant.Uses:
		return refuse("token %s has been used; `token create --uses N` makes one for several workers", grant.ID)
	case namesake != nil && !grant.Reusable:
		return refuse("the pool has a worker %q already; start it with its state folder, "+
			"or take its name over with a token made --reusable", h.Name)
	case namesake.Connected():
		return nil, wire.Errorf(wire.Busy, "the pool has a worker %q already, which is not silent", h.Name)
	}
	for _, w := range s.Workers {
		if w != namesake && (bytes.Equal(w.Key, key) || w.Curve == h.Curve) {
			return refuse("its keys are those of worker %q", w.Name)
		}
	}
	return WorkerJoined{h.Name, grant.ID, h.Curve, key}, nil
}

// Revoke ends a token.
func (s *State) Revoke(id string) ([]Event, error) {
	if s.Tokens[id] == nil {
		return nil, wire.Errorf(wire.NotFound, "the pool has no such token; `token list` gives their ids")
	}
	return []Event{TokenRevoked{id}}, nil
}

// Undeploy removes a graph.
func (s *State) Undeploy(name string) ([]Event, error) {
	if s.Instances[name] == nil {
		return nil, wire.Errorf(wire.NotFound, "no graph %.80q is deployed in the pool", name)
	}
	return []Event{InstanceDeleted{name}}, nil
}

// HandleReport turns a worker's report into events about that worker and its graphs.
// A heartbeat that says nothing new gives none.
func (s *State) HandleReport(name, session string, r *Report) (events []Event) {
	w := s.Workers[name]
	if w == nil || w.Session != session {
		return nil
	}
	if r.Beat != nil && r.Beat.Draining && w.State == Available {
		events = append(events, WorkerStateChanged{name, session, Draining})
	}
	if r.Profile != nil {
		events = append(events, ProfileUpdated{name, *r.Profile})
	}
	if r.Beat != nil && r.Posts != nil &&
		(!slices.Equal(r.Beat.Labels, w.Labels) || !slices.EqualFunc(r.Posts, w.Posts, SamePost)) {
		events = append(events, PostsUpdated{name, r.Beat.Labels, r.Posts})
	}
	if r.Settings != nil {
		events = append(events, s.recordSettings(w, *r.Settings)...)
	}
	if r.Serving != nil {
		events = append(events, s.takeovers(name, *r.Serving)...)
	}
	if r.Runners != nil {
		runners := slices.Clone(*r.Runners)
		for i := range runners {
			runners[i].Worker = name
		}
		if !slices.Equal(runners, s.Runners[name]) {
			events = append(events, RunnersUpdated{name, runners})
		}
	}
	if r.Edges != nil {
		events = append(events, s.edgesTo(w, *r.Edges)...)
	}
	return events
}

// edgesTo keeps the noise of measurement out of the log: a figure counts when it has doubled or halved.
func (s *State) edgesTo(w *Worker, edges []Edge) (events []Event) {
	near := func(a, b float64) bool { return a == b || math.Max(a, b) < 2*math.Min(a, b) }
	reported := make(map[string]bool)
	for _, edge := range edges {
		from := s.Workers[edge.From]
		reported[edge.From] = true
		if !from.Connected() {
			continue
		}
		edge.To, edge.FromAddress, edge.ToAddress = w.Name, from.Address, w.Address
		old := s.Edges[edgeKey(edge.From, edge.To)]
		if old == nil || old.Protocol != edge.Protocol ||
			!near(old.BytesPerSecond, edge.BytesPerSecond) || !near(old.LatencySeconds, edge.LatencySeconds) {
			events = append(events, EdgeSet{edge})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(s.Edges)) {
		if edge := s.Edges[key]; edge.To == w.Name && !reported[edge.From] {
			events = append(events, EdgeDeleted{edge.From, edge.To})
		}
	}
	return events
}

// Changes returns what a worker that knows an older state must be told. It is nil if there is nothing.
func (s *State) Changes(old *State, worker string) *Notice {
	n := &Notice{Index: s.Index, Workers: diff(old.Workers, s.Workers), Instances: diff(old.Instances, s.Instances)}
	hasWorker := func(i Instance) bool { return i.Has(worker) }
	for name, instance := range n.Instances {
		if instance != nil && !slices.ContainsFunc(instance.Generations(), hasWorker) {
			n.Instances[name] = nil
		}
	}
	if !maps.Equal(old.Coordinators, s.Coordinators) {
		n.Coordinators = s.Addresses()
	}
	if old.Settings.Version != s.Settings.Version {
		n.Settings = new(s.Settings)
	}
	if len(n.Workers)+len(n.Instances)+len(n.Coordinators) == 0 && n.Settings == nil {
		return nil
	}
	return n
}

func diff[V any](old, now map[string]*V) map[string]*V {
	changes := make(map[string]*V)
	for key, value := range now {
		if old[key] != value {
			changes[key] = value
		}
	}
	for key := range old {
		if now[key] == nil {
			changes[key] = nil
		}
	}
	return changes
}

// Addresses lists the coordinators.
func (s *State) Addresses() []string { return slices.Sorted(maps.Values(s.Coordinators)) }
