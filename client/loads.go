package client

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// loadKey names what a node's Load has returned.
type loadKey struct {
	node   string
	layers Layers
}

// loaded is a value that a node's Load has returned. It is kept while it is the
// latest of its node in some walk, or while a request that has used it lives.
type loaded struct {
	value    any
	walks    map[string]bool
	requests map[string]bool
}

// loadAll loads for the duties that the runner was given when it attached.
func (s *runnerState) loadAll(ctx context.Context) error {
	for _, number := range slices.Sorted(maps.Keys(s.duties)) {
		if err := s.load(ctx, s.duties[number], nil); err != nil {
			return err
		}
	}
	return nil
}

// load gives a batch the value for its duty's layers, and calls the node's Load if there is none.
func (s *runnerState) load(ctx context.Context, duty *wire.Duty, batch []*Task) error {
	load, key := s.Nodes[duty.Node].Load, loadKey{duty.Node, duty.Layers}
	if load == nil {
		return nil
	}
	for otherKey, other := range s.loads {
		if otherKey.node == key.node && otherKey != key {
			delete(other.walks, duty.Walk)
			s.unloadIfUnused(otherKey)
		}
	}
	if s.loads[key] == nil {
		value, err := load(ctx, duty.Layers)
		if err != nil {
			return fmt.Errorf("loading node %q: %w", duty.Node, err)
		}
		s.loads[key] = &loaded{value, make(map[string]bool), make(map[string]bool)}
	}
	l := s.loads[key]
	l.walks[duty.Walk] = true
	for _, t := range batch {
		t.Loaded = l.value
		if s.known[t.Request] != nil {
			l.requests[t.Request] = true
		}
	}
	return nil
}

func (s *runnerState) unloadIfUnused(key loadKey) {
	if l := s.loads[key]; len(l.walks)+len(l.requests) == 0 {
		s.unload(key)
	}
}

func (s *runnerState) unload(key loadKey) {
	if closer, ok := s.loads[key].value.(io.Closer); ok {
		_ = closer.Close() // no request is left to tell
	}
	delete(s.loads, key)
}
