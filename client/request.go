package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Deploy gives the text of a graph file to the client's worker, which passes it on to the
// others. A file that gives no labels must name that worker. Its commands are never run.
func (c *Client) Deploy(ctx context.Context, file []byte) error { return c.deploy(ctx, file, false) }

// Replace is Deploy for a graph that may be deployed already, with another text. It does
// not wait for the change: the old graph takes requests until the new one is ready.
func (c *Client) Replace(ctx context.Context, file []byte) error { return c.deploy(ctx, file, true) }

func (c *Client) deploy(ctx context.Context, file []byte, replace bool) error {
	if len(file) > wire.MaxDescription {
		return wire.Errorf(wire.TooLarge, "a graph file of %d bytes is too large", len(file))
	}
	request := &wire.Deploy{ID: c.sender.NextID(), Source: file, Replace: replace}
	_, err := c.ask(ctx, request.ID, request)
	return err
}

// Undeploy removes a graph from all its workers, and fails its requests.
func (c *Client) Undeploy(ctx context.Context, graph string) error {
	request := &wire.Undeploy{ID: c.sender.NextID(), Graph: graph}
	_, err := c.ask(ctx, request.ID, request)
	return err
}

// Request is work for a graph.
type Request struct {
	Graph  string
	Inputs []tensor.Tensor
	// Params reaches every node as it is. It has up to 1 MiB.
	Params []byte
	// Timings asks for Submission.Timings.
	Timings bool
	// Steer chooses the walks of the named partitions, in place of the file. Next
	// calls it at the start, with "", and after each walk, whose outputs have come by then.
	Steer map[string]func(after string) (Walk, error)
	// Traceparent, if not empty, is the W3C traceparent of the trace that the request belongs to.
	Traceparent string
}

// Walk is what a steered partition does next. The zero value ends it.
type Walk struct {
	Name string
	// Inputs are persisted, for this walk and later ones.
	Inputs []tensor.Tensor
	// Drop names persisted signals that no walk after this one needs.
	Drop []string
}

// Output is a signal that a request has sent to its client. Its tensors are
// read-only, and valid until Release.
type Output struct {
	Name, Node, Walk string
	Loops            []uint32 // the iterations in which it was made, outermost first
	// Repeats says that the request may give more outputs of this name.
	Repeats bool
	Tensors []tensor.Tensor

	from inboxItem
}

// Release gives the output's memory back. It may be called more than once.
func (o *Output) Release() {
	o.from.release()
	o.from = inboxItem{}
}

// NodeTiming is where a request's time went at one node, over all its steps:
// ready but not yet running, in the node's function, and in moving its tensors.
type NodeTiming struct {
	Node                     string
	Steps                    int
	Queue, Compute, Transfer time.Duration
}

// What a request has made, consumed and been given by its runners.
type (
	Usage       = wire.Usage
	TokenCount  = wire.TokenCount
	StreamUsage = wire.StreamUsage
	Resource    = wire.Resource
)

// Submission is a request that is under way. Only Cancel may be called concurrently.
type Submission struct {
	// ID is the name by which runners and status know the request.
	ID string
	// Timings is set once Next has returned io.EOF.
	Timings []NodeTiming
	// Usage is set once Next has returned io.EOF, or the request's failure.
	Usage Usage

	in      *inbox
	ctx     context.Context
	receipt *Receipt
	steer   map[string]func(string) (Walk, error)
	stop    func() bool
	turn    *wire.Turn // while it is being steered, and so after a panic there
}

// Submit gives a request to the client's worker, which conducts it, and returns
// once it is queued there. The inputs may then change. The request is cancelled
// when ctx ends. Call Close when its outputs are no longer wanted.
func (c *Client) Submit(ctx context.Context, r Request) (*Submission, error) {
	if len(r.Params) > wire.MaxParams {
		return nil, wire.Errorf(wire.TooLarge, "a request's parameters take %d bytes, above the limit of %d",
			len(r.Params), wire.MaxParams)
	}
	s := &Submission{in: openInbox(c), ctx: ctx, steer: r.Steer}
	m := Message{Tensors: r.Inputs, Traceparent: r.Traceparent}
	if deadline, ok := ctx.Deadline(); ok {
		m.TTL = max(time.Until(deadline), 1)
	}
	steered := slices.Sorted(maps.Keys(r.Steer))
	submit := &wire.Submit{ID: s.in.id, Graph: r.Graph, Params: r.Params, Steer: steered, Timings: r.Timings}
	s.receipt = c.enclose(ctx, submit, m, wire.Send{ID: s.in.id, WantDone: true})
	err := s.receipt.Accepted(context.Background())
	if err == nil {
		var first inboxItem
		first, err = s.in.next(context.Background())
		if f, ok := first.frame.(*wire.Submitted); ok {
			s.ID = f.Request
		}
	}
	if err != nil {
		s.receipt.Cancel()
		s.in.close(err)
		return nil, s.explain(err)
	}
	s.stop = context.AfterFunc(ctx, func() {
		s.Cancel()
		time.AfterFunc(sender.Grace, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			s.in.fail(because(ctx, noAnswer(c.worker)))
		})
	})
	return s, nil
}

// Cancel asks for the request to end. Next then returns ErrCancelled, unless it had ended.
func (s *Submission) Cancel() { s.receipt.Cancel() }

// Close cancels the request if it is still running, and releases the outputs that Next has not returned.
func (s *Submission) Close() { s.end(wire.Errorf(wire.Closed, "the submission is closed")) }

func (s *Submission) end(why error) {
	if s.stop() {
		s.Cancel()
	}
	s.turn = nil
	s.in.close(why)
}

// Next waits for the next output. After the last it returns io.EOF, or why the request failed.
func (s *Submission) Next() (*Output, error) {
	for {
		item, err := s.nextItem()
		switch f := item.frame.(type) {
		case *wire.Output:
			o := &Output{Name: f.Name, Node: f.Node, Walk: f.Walk, Loops: f.Loops.List(), Repeats: f.Repeats}
			o.from = item
			o.Tensors, err = assemble(f.Name, f.Parcels, item.passes, nil)
			if err == nil {
				return o, nil
			}
			o.Release()
		case *wire.Turn:
			err = s.takeTurn(f)
		case *wire.Account:
			s.Usage = f.Usage
			for _, t := range f.Nodes {
				s.Timings = append(s.Timings, NodeTiming{
					Node: t.Node, Steps: int(t.Steps), Queue: time.Duration(t.Queue) * time.Microsecond,
					Compute:  time.Duration(t.Compute) * time.Microsecond,
					Transfer: time.Duration(t.Transfer) * time.Microsecond,
				})
			}
		case *wire.Progress:
			s.stop()
			err = cmp.Or(s.explain(s.receipt.Done(context.Background())), io.EOF)
		}
		if err != nil {
			s.end(err)
			return nil, err
		}
	}
}

func (s *Submission) nextItem() (inboxItem, error) {
	if s.turn != nil {
		return inboxItem{frame: s.turn}, nil
	}
	return s.in.next(context.Background())
}

func (s *Submission) takeTurn(f *wire.Turn) error {
	s.turn = f
	next, err := s.steer[f.Partition](f.After)
	s.turn = nil
	if err != nil {
		return fmt.Errorf("steering partition %q: %w", f.Partition, err)
	}
	steer := &wire.Steer{ID: s.in.id, Partition: f.Partition, Walk: next.Name, Drop: next.Drop}
	receipt := s.in.c.enclose(s.ctx, steer, Message{Tensors: next.Inputs}, wire.Send{})
	return s.explain(receipt.Accepted(context.Background()))
}

// explain words the failure of the request's pass as the request's own.
func (s *Submission) explain(err error) error {
	err = soleFailure(err)
	switch ended := s.ctx.Err(); {
	case errors.Is(err, wire.Expired):
		return fmt.Errorf("%w: %w", context.DeadlineExceeded, err)
	case ended != nil && errors.Is(err, wire.Cancelled) && !errors.Is(err, ended):
		return because(s.ctx, err)
	}
	return err
}
