// Package lobby bounds the connections that have yet to say who they are. A new
// connection is never refused to keep them: the one that has waited longest is closed.
// It also counts what each address has tried lately.
package lobby

import (
	"sync"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// scarceLimit is how many may wait while the process is short of file descriptors.
const scarceLimit = 8

// Lobby is safe for concurrent use. Do not copy one in use.
type Lobby struct {
	Limit int

	mu      sync.Mutex
	waiting fifo.List[func(why error)]
}

// Enter adds a connection. A later call may take it out again, and then calls
// evict, which must close it without waiting. leave reports whether it was still in.
func (l *Lobby) Enter(evict func(why error)) (leave func() bool) {
	limit := scarceLimit
	why := sock.CheckSpareFiles()
	if why == nil {
		limit = l.Limit
		why = wire.Errorf(wire.TooLarge, "%d connections have yet to greet, which is the limit", l.Limit)
	}
	place := new(fifo.Node[func(error)])
	var evicted []func(error)
	l.mu.Lock()
	l.waiting.Push(place, evict)
	for l.waiting.Len() > limit {
		evicted = append(evicted, l.waiting.Front().Value)
		l.waiting.Front().Remove()
	}
	l.mu.Unlock()
	for _, evict := range evicted {
		evict(why)
	}
	return func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		defer place.Remove()
		return place.Listed()
	}
}
