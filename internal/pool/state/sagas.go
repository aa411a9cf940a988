package state

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// retireAfter is how long a coordinator that is gone stays in new tokens.
const retireAfter = time.Hour

// Sagas derives the events that follow from a state and from time passing. Only
// the leader runs it, on the latest state and never during a replay. A new leader
// starts its clocks afresh.
type Sagas struct {
	// Stable is how long all of a graph's workers must have been ready.
	Stable time.Duration
	// Silence is how long the worker of a coordinator that is gone has to find another,
	// and a lost one to come back before its nodes are placed again.
	Silence time.Duration

	since map[string]time.Time // of the conditions that held at the last call
	// attempts has what came of placing graphs in the state tried. They are not placed again until it changes.
	attempts map[string]*attempt
	tried    *State
}

// attempt is what came of placing a graph again.
type attempt struct {
	next Instance
	fits bool
}

// Next returns what is due. alive has the lives of the coordinators that are running, each as ID/LEASE.
// It may place graphs, which can take seconds in a large pool.
func (g *Sagas) Next(s *State, alive []string, now time.Time) []Event {
	if !s.placesLike(g.tried) {
		g.attempts = make(map[string]*attempt)
	}
	g.tried = s
	return g.due(s, alive, now, true)
}

// Confirm is Next for a state that may be later than the one of the last Next. It places no graph,
// and so is quick: it has the placements of that call, as far as this state allows them.
func (g *Sagas) Confirm(s *State, alive []string, now time.Time) []Event {
	return g.due(s, alive, now, false)
}

func (g *Sagas) due(s *State, alive []string, now time.Time, mayPlace bool) (events []Event) {
	held := g.since
	g.since = make(map[string]time.Time)
	lasted := func(condition string, d time.Duration) bool {
		g.since[condition] = cmp.Or(held[condition], now)
		return now.Sub(g.since[condition]) >= d
	}
	for _, id := range slices.Sorted(maps.Keys(s.Coordinators)) {
		running := slices.ContainsFunc(alive, func(life string) bool { return strings.HasPrefix(life, id+"/") })
		if !running && lasted("gone "+id, retireAfter) {
			events = append(events, CoordinatorRetired{id})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.Workers)) {
		w := s.Workers[name]
		if w.Connected() && !slices.Contains(alive, w.Via) && lasted("orphan "+w.Session, g.Silence) {
			events = append(events, WorkerStateChanged{name, w.Session, Lost})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.Profiles)) {
		if !s.Workers[name].Connected() {
			events = append(events, WorkerRemoved{name})
		}
	}
	overdue := make(map[string]bool)
	for name, w := range s.Workers {
		overdue[name] = w.State == Lost && lasted("lost "+w.Session, g.Silence) || w.State == Left
	}
	placing := false // one at a time, so that the next sees its load
	for _, name := range slices.Sorted(maps.Keys(s.Instances)) {
		instance := s.Instances[name]
		hasNeeds := haveNeeds(instance.Stages)
		unable := func(worker string) bool { return hasNeeds && isOlder(s.Workers[worker]) }
		gone := func(worker string) bool { return s.Workers[worker] == nil || overdue[worker] || unable(worker) }
		shortfall := ""
		if !instance.Placed() || slices.ContainsFunc(chosen(instance.Stages), gone) {
			shortfall = instance.Shortfall
			if mayPlace && !placing && g.attempts[name] == nil {
				next, fits := s.place(*instance, instance, now)
				g.attempts[name] = &attempt{next, fits}
			}
			if a := g.attempts[name]; a != nil && !placing && s.allows(&a.next, g.tried) {
				if a.fits {
					events = append(events, InstanceReplaced{a.next})
					placing = true
					continue
				}
				shortfall = a.next.Shortfall
			}
		}
		if shortfall != instance.Shortfall {
			events = append(events, InstanceFellShort{name, shortfall})
		}
		// A worker that has reconnected has a new session, which starts the window again.
		condition := fmt.Sprint("ready ", name, " ", instance.ID)
		ready := instance.Placed() && !slices.ContainsFunc(instance.Workers, func(worker string) bool {
			w := s.Workers[worker]
			if w != nil {
				condition += " " + w.Session
			}
			return w == nil || w.State != Available || unable(worker)
		})
		if instance.Active && !ready {
			events = append(events, InstanceDeactivated{name})
		} else if !instance.Active && ready && lasted(condition, g.Stable) {
			events = append(events, InstanceActivated{name})
		}
	}
	return append(events, s.taskSagas(now)...)
}
