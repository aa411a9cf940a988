package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Client is a connection to a worker.
type Client struct {
	dialer Dialer
	worker string
	home   *link
	pump   *sock.Pump
	sender *sender.Sender
	leases leases // locked before mu

	mu      sync.Mutex
	err     error // why no new call may begin
	calls   map[uint64]chan answer
	inboxes map[uint64]*inbox
	sources map[uint64]*source
	passes  fifo.List[*Pass] // not yet both ended and released
	layouts wire.LayoutCache
	end     wire.End // reused, so that ending a pass allocates nothing
}

// link is a socket to a worker. The worker takes its EOF as proof that this
// process neither reads nor writes the arena, so it stays open while anything
// does, even after Close. Its references are counted under Client.mu.
type link struct {
	conn *sock.Conn
	refs int
}

func (l *link) unref() {
	l.refs--
	if l.refs > 0 {
		return
	}
	l.conn.Flush()
	if l.conn.Backlog(-1) == nil {
		l.conn.Close()
		return
	}
	go func() {
		l.conn.Drain(sender.Grace)
		l.conn.Close()
	}()
}

// answer is what a call gets: an error, passes, or another frame.
type answer struct {
	frame  wire.Frame
	passes []*Pass
	err    error
}

// Worker returns the name of the worker that c is connected to.
func (c *Client) Worker() string { return c.worker }

// Close makes every blocked call return, and finishes the passes that the caller
// has not ended; if a panic runs it, they go back as redelivered. Those of RecvMany
// that the caller never touched go back as never delivered. Views stay valid until
// they are released. It may be called more than once.
func (c *Client) Close() error {
	c.shutdown(wire.Errorf(wire.Closed, "the client of worker %q is closed", c.worker), closingVerdict())
	c.home.conn.Drain(sender.Grace)
	return nil
}

func (c *Client) closed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err != nil
}

// shutdown ends the client's use of its worker, once. The verdict is for the passes that the caller has
// touched, and Leave requeues the others. It is zero if the connection was lost. The worker may still be
// listening then, and the caller may still read any pass, so each must come again as redelivered.
func (c *Client) shutdown(why error, verdict wire.Verdict) {
	c.mu.Lock()
	if c.err != nil {
		c.mu.Unlock()
		return
	}
	c.err = why
	for p := range c.passes.All() {
		if verdict == 0 && !p.ended { // it stays open, so that ending it reports the loss
			c.home.conn.Queue(&wire.End{Delivery: p.delivery.ID, Verdict: wire.Abandon}, nil)
		} else if verdict != 0 && p.touched.Load() {
			p.end(verdict, "", false)
		}
	}
	for _, in := range c.inboxes {
		if in.beforeLeave != nil {
			in.beforeLeave()
		}
	}
	c.home.conn.Post(&wire.Leave{})
	for id, call := range c.calls {
		call <- answer{err: why}
		delete(c.calls, id)
	}
	for _, in := range c.inboxes {
		in.abandon(why)
	}
	c.mu.Unlock()

	c.sender.Fail(why)
	c.pump.Interrupt()
	c.leases.returnAll(c.home.conn)

	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.sources {
		c.forgetSource(id)
	}
	c.home.unref()
}

// read handles the worker's frames until the connection ends.
func (c *Client) read() {
	err := c.pump.Run()
	if err == io.EOF {
		err = errors.New("it has stopped")
	}
	c.shutdown(wire.Errorf(wire.Lost, "worker %q was lost: %v", c.worker, err), 0)
	c.rehome()
	c.home.conn.Discard()
}

func (c *Client) handle(frame wire.Frame, files []*os.File) error {
	if err := c.route(frame); err != nil || c.sender.Handle(frame) {
		return err
	}
	switch f := frame.(type) {
	case *wire.Segment:
		defer sock.CloseFiles(files)
		return c.addSegment(f, files)
	case *wire.Source:
		return c.addSource(f, files)
	case *wire.Retire:
		c.retire(f)
	case *wire.SourceGone:
		c.mu.Lock()
		c.forgetSource(f.ID)
		c.mu.Unlock()
	case *wire.Lend:
		c.leases.add(f)
		if c.closed() {
			c.leases.returnAll(c.home.conn)
		}
	case *wire.Soon:
		c.pump.Expect()
	case *wire.Recall:
		c.leases.returnAll(c.home.conn)
	case *wire.Deliver:
		return c.deliver(f)
	case *wire.Reply:
		c.answer(f.ID, answer{frame: f, err: f.Error.Err()})
	case *wire.Reserved:
		c.answer(f.ID, answer{frame: f})
	case *wire.Progress:
		c.answer(f.ID, answer{frame: f, err: f.Error.Err()})
	case *wire.Bye:
		return f.Error
	}
	sock.CloseFiles(files)
	return nil
}

func (c *Client) answer(id uint64, a answer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.calls[id]; call != nil {
		delete(c.calls, id)
		call <- a
	}
}

// call sends a request and waits for its answer. If ctx ends first, it cancels
// the request but still waits a little: a pass that was on its
// way is then received in order, and an error says what the worker waited for.
func (c *Client) call(ctx context.Context, id uint64, request wire.Frame) answer {
	if err := ctx.Err(); err != nil {
		return answer{err: err}
	}
	call := make(chan answer, 1)
	c.mu.Lock()
	if err := c.err; err != nil {
		c.mu.Unlock()
		return answer{err: err}
	}
	c.calls[id] = call
	c.home.conn.Queue(request, nil)
	c.mu.Unlock()
	c.home.conn.Flush()
	var a answer
	answered := false
	c.pump.Await(ctx, func() bool { return len(call) > 0 }, func() {
		select {
		case a = <-call:
			answered = true
		case <-ctx.Done():
		}
	})
	if answered {
		return a
	} else if len(call) > 0 {
		return <-call
	}
	c.home.conn.Post(&wire.Cancel{ID: id})
	timer := time.AfterFunc(sender.Grace, func() { c.abandon(id) })
	defer timer.Stop()
	a = <-call
	if a.err != nil {
		a.err = because(ctx, a.err)
	}
	return a
}

// abandon ends a call that the worker has not answered. The worker will take
// back what it delivers for it before it reads a later request.
func (c *Client) abandon(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.calls[id]; call != nil {
		delete(c.calls, id)
		c.home.conn.Post(&wire.Cancel{ID: id, Undo: true})
		call <- answer{err: noAnswer(c.worker)}
	}
}

func noAnswer(worker string) error {
	return wire.Errorf(wire.Cancelled, "worker %q does not answer", worker)
}

func because(ctx context.Context, detail error) error {
	return fmt.Errorf("%w: %w", ctx.Err(), detail)
}

func (c *Client) ask(ctx context.Context, id uint64, request wire.Frame) (*wire.Reply, error) {
	a := c.call(ctx, id, request)
	reply, ok := a.frame.(*wire.Reply)
	if a.err == nil && !ok {
		return nil, unexpected(c.worker, request)
	}
	return reply, a.err
}

func unexpected(worker string, request wire.Frame) error {
	return wire.Errorf(wire.Invalid, "worker %q gave the wrong kind of answer to a %s", worker, wire.Name(request))
}

// Status asks the worker about itself.
func (c *Client) Status(ctx context.Context) (*Status, error) {
	request := &wire.Inspect{ID: c.sender.NextID()}
	reply, err := c.ask(ctx, request.ID, request)
	if err != nil {
		return nil, err
	}
	status := new(Status)
	if err := json.Unmarshal(reply.Body, status); err != nil {
		return nil, fmt.Errorf("status of worker %q: %w", c.worker, err)
	}
	return status, nil
}

// Purge fails the passes that wait in the channel "worker/channel", and returns
// how many there were. Those that consumers have are left alone. An address
// with no slash is one of the client's own worker, here and in every other call.
func (c *Client) Purge(ctx context.Context, address string) (int, error) {
	if err := wire.CheckAddress(address); err != nil {
		return 0, err
	}
	request := &wire.Purge{ID: c.sender.NextID(), Address: address}
	reply, err := c.ask(ctx, request.ID, request)
	if err != nil {
		return 0, err
	}
	return reply.Count, nil
}

// Drop removes the key "worker/key". Those who fetched it keep their views.
func (c *Client) Drop(ctx context.Context, address string) error {
	if err := wire.CheckAddress(address); err != nil {
		return err
	}
	request := &wire.Drop{ID: c.sender.NextID(), Address: address}
	_, err := c.ask(ctx, request.ID, request)
	return err
}
