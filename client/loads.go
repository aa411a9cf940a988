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

// loaded is a value that a node's Load has returned. It is kept while its
// layers are the node's latest, or while a request that has used it lives.
type loaded struct {
	value    any
	requests map[string]bool
}

// loadAll loads for the runner's first duties, of which those of the latest instance have the highest numbers.
func (s *runnerState) loadAll(ctx context.Context) error {
	seen := make(map[[2]string]bool)
	for _, number := range slices.Backward(slices.Sorted(maps.Keys(s.duties))) {
		duty := s.duties[number]
		if seen[[2]string{duty.Node, duty.Walk}] {
			continue
		}
		seen[[2]string{duty.Node, duty.Walk}] = true
		s.latest[loadKey{duty.Node, duty.Layers}] = true
		if err := s.load(ctx, duty, nil); err != nil {
			return err
		}
	}
	return nil
}

// noteReplacement takes a duty in a graph that has replaced another.
func (s *runnerState) noteReplacement(duty *wire.Duty) {
	maps.DeleteFunc(s.latest, func(key loadKey, _ bool) bool { return key.node == duty.Node })
	s.latest[loadKey{duty.Node, duty.Layers}] = true
	for key := range s.loads {
		s.unloadIfUnused(key)
	}
}

// load gives a batch the value for its duty's layers, and calls the node's Load if there is none.
func (s *runnerState) load(ctx context.Context, duty *wire.Duty, batch []*Task) error {
	load, key := s.Nodes[duty.Node].Load, loadKey{duty.Node, duty.Layers}
	if load == nil {
		return nil
	}
	if s.loads[key] == nil {
		value, err := load(ctx, duty.Layers)
		if err != nil {
			return fmt.Errorf("loading node %q: %w", duty.Node, err)
		}
		s.loads[key] = &loaded{value, make(map[string]bool)}
	}
	l := s.loads[key]
	for _, t := range batch {
		t.Loaded = l.value
		if s.known[t.Request] != nil {
			l.requests[t.Request] = true
		}
	}
	return nil
}

func (s *runnerState) unloadIfUnused(key loadKey) {
	if !s.latest[key] && len(s.loads[key].requests) == 0 {
		s.unload(key)
	}
}

func (s *runnerState) unload(key loadKey) {
	if closer, ok := s.loads[key].value.(io.Closer); ok {
		_ = closer.Close() // no request is left to tell
	}
	delete(s.loads, key)
}
