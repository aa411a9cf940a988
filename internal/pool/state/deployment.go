package state

import (
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/spec"
)

// Search is the error of a command that has yet to place a graph, which can take seconds in a
// large pool. The caller runs it while other commands go on, and then decides the command again.
type Search func()

func (Search) Error() string { return "the graph has yet to be placed" }

// Deployment returns a command that decides as Deploy does, but leaves the placing to a Search.
func Deployment(g *spec.Graph, worker string, replace bool, now time.Time) func(*State) ([]Event, error) {
	var basis *State
	var next *Instance
	var err error
	return func(s *State) ([]Event, error) {
		if basis != nil && s.allows(next, basis) && s.Workers[worker] == basis.Workers[worker] {
			return s.storing(next), err
		}
		return nil, Search(func() {
			basis = s
			next, err = s.nextInstance(g, worker, replace, now)
		})
	}
}

// allows reports whether an instance that was placed in an earlier state is still right: no memory has been
// promised since, and its workers are as they were. Others may have come or gone. The instance may be nil.
func (s *State) allows(next *Instance, basis *State) bool {
	samePromises := func(a, b *Instance) bool { return a.ID == b.ID && a.Deployed == b.Deployed }
	differs := func(name string) bool {
		return s.Workers[name] != basis.Workers[name] || !sameOffer(s.Profiles[name], basis.Profiles[name])
	}
	return maps.EqualFunc(s.Instances, basis.Instances, samePromises) &&
		(next == nil || !slices.ContainsFunc(next.Workers, differs))
}

// placesLike reports whether the same graphs fit another state, which may be nil.
func (s *State) placesLike(other *State) bool {
	return other != nil && maps.Equal(s.Workers, other.Workers) &&
		maps.EqualFunc(s.Profiles, other.Profiles, sameOffer) && maps.Equal(s.Instances, other.Instances)
}

// sameOffer reports whether two profiles, which may be nil, are alike in all that placing reads.
func sameOffer(a, b *Profile) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Host == b.Host && a.MemoryID == b.MemoryID && a.OfferedBytes == b.OfferedBytes
}
