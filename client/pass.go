package client

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Pass is a received pass. Its tensors are views of shared memory: their Data
// and Shape are read-only, and Data is valid until the tensor is released.
type Pass struct {
	c        *Client
	layout   *wire.Layout
	delivery wire.Delivery
	touched  atomic.Bool // the caller has asked for it alone, or has looked at it

	// Guarded by c.mu.
	node     fifo.Node[*Pass]
	link     *link // on which the tensors are held; nil once all are released
	moved    *link // on which they were held first, if they have been rehomed
	source   *source
	mappings mappings
	few      [1]*mapping
	released []bool // nil until some, but not all, are
	left     int
	ended    bool
}

func newPass(c *Client, d *wire.Delivery) (*Pass, error) {
	layout, err := c.layouts.Parse(d.Table)
	if err != nil {
		return nil, err
	}
	source := c.sources[d.Source]
	if source == nil {
		return nil, fmt.Errorf("a pass came from the unknown source %d", d.Source)
	}
	p := &Pass{c: c, layout: layout, delivery: *d, link: c.home, source: source, left: len(layout.Tensors)}
	p.mappings = source.use(p.few[:0], d.Places, false)
	if err := layout.CheckPlaces(d.Places, p.mappings.size); err != nil {
		p.mappings.unref()
		return nil, err
	}
	source.refs++
	c.home.refs++
	c.passes.Push(&p.node, p)
	return p, nil
}

// view returns a tensor whose place has been checked.
func view(layout *wire.Layout, places wire.Places, ms mappings, i int) tensor.Tensor {
	spec := &layout.Tensors[i]
	segment, offset := layout.Place(places, i)
	data := []byte{}
	if spec.Size > 0 {
		data = ms.memory(segment)[offset : offset+spec.Size : offset+spec.Size]
	}
	return tensor.Tensor{Name: spec.Name, DType: spec.DType, Shape: spec.Shape, Data: data}
}

// Len returns the number of tensors.
func (p *Pass) Len() int {
	p.touched.Store(true)
	return len(p.layout.Tensors)
}

// Metadata returns a copy of the pass's metadata.
func (p *Pass) Metadata() map[string]string {
	p.touched.Store(true)
	return p.delivery.Metadata.Map()
}

// Traceparent returns the W3C traceparent with which to continue the pass's trace, or "" if it has none.
func (p *Pass) Traceparent() string {
	p.touched.Store(true)
	return p.delivery.Traceparent
}

// Redelivered reports whether an earlier consumer died or panicked with this pass.
func (p *Pass) Redelivered() bool {
	p.touched.Store(true)
	return p.delivery.Redelivered
}

// At returns the i-th tensor, in the sender's order. Once the tensor has been
// released, its Data is nil.
func (p *Pass) At(i int) tensor.Tensor {
	p.touched.Store(true)
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	return p.at(i)
}

// Tensor returns the named tensor, as At does.
func (p *Pass) Tensor(name string) (tensor.Tensor, bool) {
	p.touched.Store(true)
	i, ok := p.layout.Find(name)
	if !ok {
		return tensor.Tensor{}, false
	}
	return p.At(i), true
}

// Tensors returns all the tensors, as At does.
func (p *Pass) Tensors() []tensor.Tensor {
	tensors := make([]tensor.Tensor, p.Len())
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	for i := range tensors {
		tensors[i] = p.at(i)
	}
	return tensors
}

func (p *Pass) at(i int) tensor.Tensor {
	if p.link == nil || p.released != nil && p.released[i] {
		spec := &p.layout.Tensors[i]
		return tensor.Tensor{Name: spec.Name, DType: spec.DType, Shape: spec.Shape}
	}
	return view(p.layout, p.delivery.Places, p.mappings, i)
}

// Finish ends the pass as done, and keeps its views. Only the first of Finish,
// Fail and Requeue has an effect, and none has any on a fetched pass. They fail
// only if the worker was lost before it could be told.
func (p *Pass) Finish() error { return endPasses([]*Pass{p}, wire.Finish, "", false) }

// Fail ends the pass as failed. The reason reaches the sender.
func (p *Pass) Fail(reason string) error {
	return endPasses([]*Pass{p}, wire.Fail, reason[:min(len(reason), wire.MaxReason)], false)
}

// Requeue puts the pass back at the front of its channel, as if it had never
// been delivered.
func (p *Pass) Requeue() error { return endPasses([]*Pass{p}, wire.Requeue, "", false) }

// Close finishes the pass, unless it has been ended, and releases all of it. If it
// is deferred and a panic runs it, the pass goes back to its channel as redelivered.
func (p *Pass) Close() error { return endPasses([]*Pass{p}, closingVerdict(), "", true) }

// CloseAll closes passes, with one write for those of one client. If a panic runs
// it, those of RecvMany that the caller never touched go back as never delivered.
func CloseAll(passes []*Pass) error { return endPasses(passes, closingVerdict(), "", true) }

func endPasses(passes []*Pass, verdict wire.Verdict, reason string, release bool) (err error) {
	for len(passes) > 0 {
		c := passes[0].c
		c.mu.Lock()
		for ; len(passes) > 0 && passes[0].c == c; passes = passes[1:] {
			if !passes[0].ended && c.err != nil {
				err = c.err
			}
			passes[0].end(verdict, reason, release)
		}
		c.mu.Unlock()
		c.home.conn.Flush()
	}
	return err
}

// Release gives back the memory of the named tensors, or with no names, of all.
// It does not end the pass. Releasing a tensor twice is harmless.
func (p *Pass) Release(names ...string) error {
	p.touched.Store(true)
	positions := make([]uint32, len(names))
	for n, name := range names {
		i, ok := p.layout.Find(name)
		if !ok {
			return wire.Errorf(wire.NotFound, "the pass has no tensor %q", name)
		}
		positions[n] = uint32(i)
	}
	p.c.mu.Lock()
	defer p.c.mu.Unlock()
	if p.link == nil {
		return nil
	}
	if len(names) > 0 && p.released == nil {
		p.released = make([]bool, p.Len())
	}
	positions = slices.DeleteFunc(positions, func(i uint32) bool {
		again := p.released[i]
		p.released[i] = true
		return again
	})
	p.left -= len(positions)
	if len(names) == 0 || p.left == 0 {
		p.link.conn.Post(&wire.Release{Delivery: p.delivery.ID})
		p.forget()
	} else if len(positions) > 0 {
		p.link.conn.Post(&wire.Release{Delivery: p.delivery.ID, Positions: positions})
	}
	return nil
}

// end queues the pass's verdict, if it has none, on the client's own socket.
// The caller holds c.mu, and must flush that socket.
func (p *Pass) end(verdict wire.Verdict, reason string, release bool) {
	release = release && p.link != nil
	together := release && !p.ended && p.link == p.c.home
	if !p.ended {
		p.ended = true
		if verdict == wire.Abandon && !p.touched.Load() {
			verdict = wire.Requeue
		}
		p.c.end = wire.End{Delivery: p.delivery.ID, Verdict: verdict, Reason: reason, Release: together}
		p.c.home.conn.Queue(&p.c.end, nil)
	}
	if release && !together {
		p.link.conn.Post(&wire.Release{Delivery: p.delivery.ID})
	}
	if release {
		p.forget()
	} else if p.link == nil {
		p.node.Remove()
	}
}

// forget drops what kept the views valid, once the worker has been told.
func (p *Pass) forget() {
	p.mappings.unref()
	p.source.unref()
	p.link.unref()
	if p.moved != nil {
		p.moved.unref()
	}
	p.link, p.moved, p.source, p.mappings = nil, nil, nil, nil
	if p.ended {
		p.node.Remove()
	}
}
