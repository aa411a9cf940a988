package agent

import (
	"context"
	"encoding/json"
	"sync"
)

// maxCommands is as many as the pool keeps receipts, so a worker outlasts the pool in remembering one.
const maxCommands = 1 << 13

// commands remembers the answers to the latest commands. A coordinator may die between
// a worker's answer and its record in the log, and the next one then asks again.
type commands struct {
	mu    sync.Mutex
	byID  map[string]*command
	order []string // of those that have their answer
}

type command struct {
	done   chan struct{}
	answer json.RawMessage // nil if it has failed
}

// once calls run, unless that has succeeded for the same id. A repeat waits for a call that is under way.
func (c *commands) once(ctx context.Context, id string, run func() (Reply, error)) (Reply, error) {
	if id == "" {
		return run()
	}
	for {
		entry, first := c.claim(id)
		if first {
			reply, err := run()
			c.settle(id, entry, reply.Answer)
			return reply, err
		}
		select {
		case <-ctx.Done():
			return Reply{}, ctx.Err()
		case <-entry.done:
		}
		if entry.answer != nil {
			return Reply{Answer: entry.answer}, nil
		}
	}
}

func (c *commands) claim(id string) (_ *command, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry := c.byID[id]; entry != nil {
		return entry, false
	} else if c.byID == nil {
		c.byID = make(map[string]*command)
	}
	c.byID[id] = &command{done: make(chan struct{})}
	return c.byID[id], true
}

func (c *commands) settle(id string, entry *command, answer json.RawMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(entry.done)
	entry.answer = answer
	if answer == nil {
		delete(c.byID, id)
		return
	}
	c.order = append(c.order, id)
	if len(c.order) > maxCommands {
		delete(c.byID, c.order[0])
		c.order = c.order[1:]
	}
}
