package cache

import (
	"context"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// surveyTimeout is how long a cache's first misses wait for the links to other workers.
	surveyTimeout = 3 * time.Second
	// resurveyAfter is how often a cache that misses looks again, for workers whose link was lost.
	resurveyAfter = 10 * time.Second
)

// survey finds the other workers that have a cache of the same name, with a call that has no keys. Both
// sides learn from any call, so a worker that opens the cache later is known from its own survey.
type survey struct {
	began      time.Time
	unanswered map[*core.Peer]bool // nil until the workers are listed
	ended      bool                // the first one has, and misses wait for no other
	waiting    []func()
}

func (f *Feature) survey(ca *cache) {
	s := &ca.survey
	s.began = f.c.Now
	if !s.ended {
		f.c.After(surveyTimeout, s.end)
	}
	var workers []string
	f.c.Go(func(context.Context) { workers = f.config.Neighbours() }, func() {
		s.unanswered = make(map[*core.Peer]bool)
		for _, worker := range workers {
			p := f.c.Peers.Dial(worker)
			if p.Lacks("caches") != nil {
				continue
			}
			s.unanswered[p] = true
			if p.Up() {
				greet(p, ca)
			}
		}
		s.answered(nil)
	})
}

func greet(p *core.Peer, ca *cache) {
	if p.Lacks("caches") != nil {
		ca.survey.answered(p)
		return
	}
	p.Tell(&wire.CacheCall{Cache: ca.status.Name, Verb: wire.CacheMatch})
}

// mayHaveMembers reports whether a miss has anyone to ask.
func (f *Feature) mayHaveMembers(ca *cache) bool {
	if f.c.Now.Sub(ca.survey.began) > resurveyAfter {
		f.survey(ca)
	}
	return !ca.survey.ended || len(ca.members) > 0
}

func (s *survey) answered(p *core.Peer) {
	delete(s.unanswered, p)
	if s.unanswered != nil && len(s.unanswered) == 0 {
		s.end()
	}
}

func (s *survey) end() {
	waiting := s.waiting
	s.ended, s.waiting = true, nil
	for _, next := range waiting {
		next()
	}
}

// then calls next once the first survey has ended.
func (s *survey) then(next func()) {
	if s.ended {
		next()
	} else {
		s.waiting = append(s.waiting, next)
	}
}
