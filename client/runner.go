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

	"github.com/tensorferry/tensorferry/internal/wait"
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
	// Load, unless nil, loads the weights of the layers that this worker is given, and Task.Loaded has
	// its result. It is called before the first step, and again if a replacement of the graph changes
	// the layers. A result that is an io.Closer is closed once no request can use it. An error
	// of the first call ends Serve, and a later one fails the batch.
	Load func(ctx context.Context, layers Layers) (any, error)
}

// runnerState is a Runner at work.
type runnerState struct {
	Runner
	c      *Client
	in     *inbox
	duties map[uint32]*wire.Duty

	answers map[uint64]pendingAnswer // by the id of their send
	loads   map[loadKey]*loaded
	latest  map[loadKey]bool
	known   map[string]*knownRequest
	kept    keptStore
	reading map[wire.Resident]bool // the current step's inputs among those
	views   [][2]uintptr           // the address ranges of the current step's inputs in the arena
}

// knownRequest is a request that the runner has seen.
type knownRequest struct {
	params    []byte
	resources map[string][]byte
	last      map[uint32]outcome // by node, if a step may be built on it
}

type outcome struct {
	run      uint64
	how      wire.TaskOutcome
	counts   []uint32 // as in wire.TaskResult
	attached []wire.Resource
}

// Serve runs nodes until ctx ends, the worker is lost, or the graph is removed,
// which gives nil. It waits for the graph to be deployed, and goes on across a
// replacement. One that takes all its nodes off the worker counts as a removal.
func (c *Client) Serve(ctx context.Context, r Runner) error {
	s := &runnerState{
		Runner: r, c: c, in: openInbox(c), loads: make(map[loadKey]*loaded), latest: make(map[loadKey]bool),
		answers: make(map[uint64]pendingAnswer), known: make(map[string]*knownRequest),
		kept: keptStore{tensors: make(map[wire.Resident]keptTensor)}, reading: make(map[wire.Resident]bool),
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
		for key := range s.loads {
			s.unload(key)
		}
	}()
	if err := s.attach(ctx); err != nil {
		return err
	} else if err := s.loadAll(ctx); err != nil {
		return err
	}
	return s.in.serve(ctx, func(item inboxItem) error {
		switch f := item.frame.(type) {
		case *wire.Work:
			return s.work(ctx, f, item)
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
		}
		return nil
	})
}

func (s *runnerState) attach(ctx context.Context) error {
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
		if !wait.Sleep(ctx, 20*time.Millisecond) {
			return because(ctx, err)
		}
	}
}

func (s *runnerState) forget(request string) {
	delete(s.known, request)
	if s.Gone != nil {
		s.Gone(request)
	}
	for key, l := range s.loads {
		delete(l.requests, request)
		s.unloadIfUnused(key)
	}
}

func (s *runnerState) stage(ctx context.Context, f *wire.Stage) {
	var staged []tensor.Tensor
	intact := &wire.Stage{ID: f.ID}
	for _, key := range f.Residents {
		if err := s.kept.check(key); err != nil {
			why := wire.Errorf(wire.Rejected, "%v", err)
			s.c.home.conn.Post(&wire.Stage{ID: f.ID, Residents: []wire.Resident{key}, Error: why})
			continue
		}
		intact.Residents = append(intact.Residents, key)
		staged = s.kept.tensors[key].appendTo(staged)
	}
	s.answer(ctx, pendingAnswer{frame: intact, failure: &intact.Error}, staged)
}

// answer sends a frame with its tensors, or if they cannot be staged, alone with the reason.
func (s *runnerState) answer(ctx context.Context, a pendingAnswer, staged []tensor.Tensor) {
	if len(staged) == 0 {
		s.c.home.conn.Post(a.frame)
		return
	}
	b, err := describe(ctx, []Message{{Tensors: staged}})
	if err != nil {
		s.fail(a, wire.AsError(err))
		return
	}
	b.Frame.Passes[0].Enclosed = wire.Append(nil, a.frame)
	id := s.c.sender.NextID()
	s.answers[id] = a
	s.in.alias(id, true)
	s.c.sendBatch(ctx, b, wire.Send{ID: id})
}

// pendingAnswer is a frame whose tensors are on their way, its Error, and the outputs that stay if it arrives.
type pendingAnswer struct {
	frame   wire.Frame
	failure *wire.Error
	kept    []wire.Resident
}

func (s *runnerState) confirm(p *wire.Progress) {
	a := s.answers[p.ID]
	delete(s.answers, p.ID)
	s.in.alias(p.ID, false)
	why := p.Error
	if len(p.Failures) > 0 {
		why = p.Failures[0].Error
	}
	if why.Code != "" {
		s.fail(a, why)
	}
}

// fail sends a frame without its tensors. The worker then never learns of the outputs that were kept.
func (s *runnerState) fail(a pendingAnswer, why wire.Error) {
	*a.failure = why
	s.c.home.conn.Post(a.frame)
	for _, key := range a.kept {
		delete(s.kept.tensors, key)
	}
}
