package worker

import (
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// clientCount counts a worker's clients. Its lock orders a client's arrival and the idle exit: either
// the client is counted and the worker stays, or the client is refused before it has been welcomed.
// The lock comes before the core's.
type clientCount struct {
	mu       sync.Mutex
	count    int
	lastBusy time.Time // when the worker last had a client, a pass or a key
	exiting  bool
}

// addClient counts a client in, unless it is one too many or too late. removeClient must follow.
func (w *Worker) addClient() error {
	if err := sock.CheckSpareFiles(); err != nil {
		return err
	}
	c := &w.clients
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.exiting:
		return wire.Errorf(wire.Unreachable, "worker %q was idle, and is exiting", w.name)
	case c.count >= maxClients:
		return wire.Errorf(wire.TooLarge, "worker %q has %d clients, which is the limit", w.name, maxClients)
	}
	c.count++
	return nil
}

func (w *Worker) removeClient() {
	c := &w.clients
	c.mu.Lock()
	defer c.mu.Unlock()
	c.count--
	c.lastBusy = time.Now()
}
