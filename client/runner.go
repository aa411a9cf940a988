package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Runner serves nodes of a graph. Its functions are called one at a time.
type Runner struct {
	// Graph is $TENSORFERRY_GRAPH by default.
	Graph string
	// Nodes are served if they are placed on the client's worker, and are among
	// $TENSORFERRY_NODES if that is set.
	Nodes map[string]Node
	// Gone, unless nil, is told once of each request that a node has seen, when it
	// has ended in any way.
	Gone func(request string)
}

// Node is the function of a node.
type Node struct {
	// MaxBatch is 64 by default, and 4,096 at most.
	MaxBatch int
	// Handle runs one step. An error fails every request of the batch.
	Handle func(ctx context.Context, batch []*Task) error
}

// serving is a Runner at work.
type serving struct {
	Runner
	c      *Client
	in     *inbox
	duties map[uint32]*wire.Duty

	answers map[uint64]answered // by the id of their send
	known   map[string]*guest
	kept    keeper
	reading map[wire.Resident]bool // the current step's inputs among those
	views   [][2]uintptr           // the address ranges of the current step's inputs in the arena
}

// guest is a request that the runner has seen.
type guest struct {
	params []byte
	last   map[uint32]outcome // by node, if a step may be built on it
}

type outcome struct {
	run    uint64
	how    wire.TaskOutcome
	counts []uint32 // as in wire.TaskResult
}

// Serve runs nodes until ctx ends, the worker is lost, or the graph is removed,
// which gives nil. It waits for the graph to be deployed, and goes on across a
// replacement. One that takes all its nodes off the worker counts as a removal.
func (c *Client) Serve(ctx context.Context, r Runner) error {
	s := &serving{
		Runner: r, c: c, in: c.openInbox(),
		answers: make(map[uint64]answered), known: make(map[string]*guest),
		kept: keeper{tensors: make(map[wire.Resident]keepsake)}, reading: make(map[wire.Resident]bool),
	}
	defer func() {
		c.home.conn.Post(&wire.Cancel{ID: s.in.id})
		for id := range s.answers {
			s.in.alias(id, false)
		}
		s.in.close(ErrClosed)
		for request := range s.known {
			s.forget(request)
		}
	}()
	if err := s.attach(ctx); err != nil {
		return err
	}
	for {
		l, err := s.in.next(ctx)
		if err != nil {
			l.release()
			return err
		}
		switch f := l.frame.(type) {
		case *wire.Work:
			if err := s.learn(f); err != nil {
				l.release()
				return err
			}
			s.work(ctx, f, l)
		case *wire.Stage:
			s.stage(ctx, f)
		case *wire.Forget:
			for _, key := range f.Residents {
				delete(s.kept.tensors, key)
			}
			for _, request := range f.Requests {
				s.forget(request)
			}
		case *wire.Progress:
			s.confirm(f)
		case *wire.Detached:
			if f.Error.Code == wire.Closed {
				return nil
			}
			return f.Error
		}
	}
}

func (s *serving) attach(ctx context.Context) error {
	request := &wire.Attach{ID: s.in.id, Graph: cmp.Or(s.Graph, os.Getenv("TENSORFERRY_GRAPH"))}
	if request.Graph == "" {
		return wire.Errorf(wire.Invalid, "the runner names no graph, and TENSORFERRY_GRAPH is not set")
	}
	only := os.Getenv("TENSORFERRY_NODES")
	for name, node := range s.Nodes {
		if node.Handle == nil || node.MaxBatch < 0 {
			return wire.Errorf(wire.Invalid, "node %q has no Handle, or a negative MaxBatch", name)
		} else if only == "" || slices.Contains(strings.Split(only, ","), name) {
			request.Nodes = append(request.Nodes, wire.Offer{Node: name, MaxBatch: cmp.Or(node.MaxBatch, 64)})
		}
	}
	for {
		reply, err := s.c.ask(ctx, request.ID, request)
		if err == nil {
			return json.Unmarshal(reply.Body, &s.duties)
		} else if !errors.Is(err, wire.NotFound) {
			return err
		}
		select {
		case <-ctx.Done():
			return because(ctx, err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// learn takes the duty that comes with a node's first step in a graph that has replaced another.
func (s *serving) learn(w *wire.Work) error {
	if len(w.Duty) == 0 {
		return nil
	}
	s.duties[w.Node] = new(wire.Duty)
	return json.Unmarshal(w.Duty, s.duties[w.Node])
}

func (s *serving) forget(request string) {
	if delete(s.known, request); s.Gone != nil {
		s.Gone(request)
	}
}

func (s *serving) stage(ctx context.Context, f *wire.Stage) {
	var staged []tensor.Tensor
	intact := &wire.Stage{ID: f.ID}
	for _, key := range f.Residents {
		err := s.kept.check(key)
		if err != nil {
			why := wire.Errorf(wire.Rejected, "%v", err)
			s.c.home.conn.Post(&wire.Stage{ID: f.ID, Residents: []wire.Resident{key}, Error: why})
			continue
		}
		intact.Residents = append(intact.Residents, key)
		staged = s.kept.tensors[key].appendTo(staged)
	}
	s.answer(ctx, answered{frame: intact, failure: &intact.Error}, staged)
}

// answer sends a frame with its tensors, or if they cannot be staged, alone with the reason.
func (s *serving) answer(ctx context.Context, a answered, staged []tensor.Tensor) {
	if len(staged) == 0 {
		s.c.home.conn.Post(a.frame)
		return
	}
	b, err := describeEnclosed(ctx, a.frame, Message{Tensors: staged})
	if err != nil {
		s.fail(a, wire.AsError(err))
		return
	}
	id := s.c.sender.NextID()
	s.answers[id] = a
	s.in.alias(id, true)
	s.c.sendBatch(ctx, b, wire.Send{ID: id})
}

// answered is a frame whose tensors are on their way, its Error, and the outputs that stay if it arrives.
type answered struct {
	frame   wire.Frame
	failure *wire.Error
	kept    []wire.Resident
}

func (s *serving) confirm(p *wire.Progress) {
	a, why := s.answers[p.ID], p.Error
	delete(s.answers, p.ID)
	s.in.alias(p.ID, false)
	if len(p.Failures) > 0 {
		why = p.Failures[0].Error
	}
	if why.Code != "" {
		s.fail(a, why)
	}
}

// fail sends a frame without its tensors. The worker then never learns of the outputs that were kept.
func (s *serving) fail(a answered, why wire.Error) {
	*a.failure = why
	s.c.home.conn.Post(a.frame)
	for _, key := range a.kept {
		delete(s.kept.tensors, key)
	}
}
