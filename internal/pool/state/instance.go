package state

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Instance is a deployed graph: one text, with one placement.
type Instance struct {
	Name    string   `json:"name"`
	ID      uint64   `json:"id"`
	Source  []byte   `json:"source,omitempty"`
	Workers []string `json:"workers"` // that it waits for: named, or placed
	// Active says that all its workers have been ready for a stable window. They
	// get it the first time that is so, and keep it.
	Active   bool `json:"active"`
	Deployed bool `json:"deployed"`

	// These are set if its file gives labels, memory or layers.
	Stages   []Stage  `json:"stages,omitempty"`
	Named    []string `json:"named,omitempty"` // the workers in the file
	Deployer string   `json:"deployer,omitempty"`
	// Shortfall says how much memory it lacks to be placed, or to be placed again.
	Shortfall string `json:"shortfall,omitempty"`

	// Takers only take requests: the deployer, and the workers of those that it replaces.
	Takers []string `json:"takers,omitempty"`
	// Origin, in a replacement, is the id under which the graph was first deployed.
	Origin uint64 `json:"origin,omitempty"`
	// Prior has the instances that serve until it has taken over, oldest first.
	Prior []Instance `json:"prior,omitempty"`
}

// First returns an id that replacements keep, and that a removal does not.
func (i *Instance) First() uint64 { return cmp.Or(i.Origin, i.ID) }

// Generations returns the prior instances and then this one, each without any prior.
func (i *Instance) Generations() []Instance {
	all := append(slices.Clone(i.Prior), *i)
	all[len(all)-1].Prior = nil
	return all
}

// Has reports whether a worker is one of the instance's.
func (i *Instance) Has(worker string) bool {
	return slices.Contains(i.Workers, worker) || slices.Contains(i.Takers, worker)
}

// Placed reports whether every stage has its workers and its memory.
func (i *Instance) Placed() bool {
	return !slices.ContainsFunc(i.Stages, func(s Stage) bool { return len(s.Workers) < s.Size || s.Pending })
}

// Placement returns what the workers need beside the text.
func (i *Instance) Placement() wire.Placement {
	p := wire.Placement{Workers: chosen(i.Stages), Takers: i.Takers}
	for _, s := range i.Stages {
		if s.Layers.Total > 0 {
			p.Layers = append(p.Layers, s.layerCount())
		}
	}
	return p
}

// Unplaced says which of the instance's workers are too old for it. If none is, and it has yet to be placed
// or has lost a worker, it says which labels too few workers match, or else how much memory is lacking.
func (i *Instance) Unplaced(workers map[string]*Worker) []string {
	gone := func(name string) bool { return !workers[name].Connected() }
	if older := tooOld(i.Stages, i.Workers, workers); older != nil {
		return older
	} else if i.Placed() && !slices.ContainsFunc(chosen(i.Stages), gone) {
		return nil
	} else if lacks := unmatched(i.Name, i.Stages, workers); lacks != nil || i.Shortfall == "" {
		return lacks
	}
	return []string{i.Shortfall}
}

// Waits says why the pool cannot give the instance to its workers, or place it again.
func (i *Instance) Waits(workers map[string]*Worker) []string {
	waits := i.Unplaced(workers)
	if i.Deployed {
		return waits
	}
	for _, worker := range i.Workers {
		if !workers[worker].Connected() {
			waits = append(waits, absence(worker))
		}
	}
	if waits == nil {
		waits = []string{"its workers have not been ready for long enough"}
	}
	for j := 0; i.Prior != nil && j < len(waits); j++ {
		waits[j] = "its replacement waits: " + waits[j]
	}
	return waits
}

// Deploy adds or replaces a graph for a worker, unless that has the same text already.
// One that cannot be placed yet is recorded all the same. An operator deploys for no worker, which is "".
func (s *State) Deploy(g *spec.Graph, worker string, replace bool, now time.Time) ([]Event, error) {
	next, err := s.nextInstance(g, worker, replace, now)
	return s.storing(next), err
}

// storing returns the events that store an instance, which may be nil.
func (s *State) storing(next *Instance) []Event {
	if next == nil {
		return nil
	} else if s.Instances[next.Name] != nil {
		return []Event{InstanceReplaced{*next}}
	}
	return []Event{InstanceCreated{*next}}
}

// nextInstance returns what Deploy stores, or nil.
func (s *State) nextInstance(g *spec.Graph, worker string, replace bool, now time.Time) (*Instance, error) {
	old := s.Instances[g.Name]
	next := Instance{Name: g.Name, Source: g.Source, Workers: namedIn(g)}
	if g.Vacancies() > 0 || g.HasNeeds() {
		next.Stages, next.Named, next.Deployer = stagesOf(g), next.Workers, worker
	}
	switch same := old != nil && bytes.Equal(old.Source, g.Source); {
	case g.HasNeeds() && isOlder(s.Workers[worker]):
		return nil, wire.Errorf(wire.Invalid, "%s", describeOlder(s.Workers[worker]))
	case g.Vacancies() == 0 && worker != "" && !next.Has(worker) && (old == nil || !old.Has(worker)):
		return nil, wire.Errorf(wire.Invalid, "graph %q does not name worker %q", g.Name, worker)
	case same && (worker == "" || old.Has(worker)):
		return nil, nil
	case old != nil && !same && !replace:
		return nil, wire.Errorf(wire.Invalid,
			"another graph named %q is deployed; replace it, or remove it first", g.Name)
	}
	next, _ = s.place(next, old, now)
	return &next, nil
}

// place returns a new instance with a draft's text, to follow old unless that is nil.
// If it does not fit, no stage has been given workers or memory.
func (s *State) place(draft Instance, old *Instance, now time.Time) (next Instance, fits bool) {
	next = Instance{
		Name: draft.Name, ID: uint64(now.UnixNano()), Source: draft.Source,
		Workers: draft.Workers, Named: draft.Named, Deployer: draft.Deployer,
	}
	takers := make(map[string]bool)
	workers := able(draft.Stages, s.Workers)
	if old != nil {
		next.ID = max(next.ID, old.ID+1)
		for _, i := range old.Generations() {
			for _, name := range slices.Concat(i.Workers, i.Takers) {
				takers[name] = workers[name].Connected()
			}
		}
	}
	fits = true
	if draft.Stages != nil {
		a := s.assign(next.Name, next.Named, draft.Stages, old.earlierStages())
		next.Stages, next.Shortfall = a.stages, a.shortfall
		fits = a.fits()
		next.Workers = slices.Compact(slices.Sorted(slices.Values(slices.Concat(next.Named, chosen(next.Stages)))))
		if next.Deployer != "" && !next.Has(next.Deployer) {
			next.Takers = []string{next.Deployer}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(takers)) {
		if takers[name] && !next.Has(name) && len(next.Takers) < wire.MaxGraphWorkers {
			next.Takers = append(next.Takers, name)
		}
	}
	return next, fits
}

// earlierStages returns the stages that a replacement follows, latest first. The instance may be nil.
func (i *Instance) earlierStages() (stages []Stage) {
	if i != nil {
		for _, generation := range slices.Backward(i.Generations()) {
			stages = append(stages, generation.stages()...)
		}
	}
	return stages
}

// stages has those of a file that names all its workers too.
func (i *Instance) stages() []Stage {
	if i.Stages != nil {
		return i.Stages
	} else if g, err := spec.Compile(i.Name, i.Source); err == nil {
		return stagesOf(g)
	}
	return nil
}

// takeovers finds the graphs in which a worker's serving instance makes prior ones needless.
func (s *State) takeovers(worker string, serving []uint64) (events []Event) {
	for _, name := range slices.Sorted(maps.Keys(s.Instances)) {
		for _, i := range slices.Backward(s.Instances[name].Generations()[1:]) {
			if i.Has(worker) && slices.Contains(serving, i.ID) {
				events = append(events, InstanceTookOver{name, i.ID})
				break
			}
		}
	}
	return events
}
