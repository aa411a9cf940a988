package runtime

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Tensors is what graphs know about tensors beyond their descriptors. A worker
// has one, on its one store. A tensor that simply lies in the worker's own arena
// has no entry, and the tag zero.
type Tensors struct {
	store   *bookkeeping.Store
	holder  bookkeeping.Holder // of what slices and kept tensors stand for
	origins []Origin           // by tag
	spare   []uint32

	described bookkeeping.Descriptors
	putting   []bookkeeping.Descriptor
}

// Origin says where a tensor is, and how it joins others.
type Origin struct {
	// A borrowed tensor lies in a peer's arena. Source is the caller's own.
	Source   any
	Shipment uint64

	// A resident one is in a runner, and its descriptor says nothing.
	Runner   *Runner
	Resident wire.Resident
	request  *request

	// bytes is a slice's parent, or a resident tensor's copy once it is staged.
	bytes bookkeeping.Hold

	Axis      spec.Axis
	Continues bool
}

// NewTensors returns an empty table for a store.
func NewTensors(store *bookkeeping.Store) *Tensors {
	return &Tensors{store: store, holder: store.NewHolder("graphs' staged outputs"), origins: make([]Origin, 1)}
}

// Len counts the tensors that have an entry.
func (t *Tensors) Len() int { return len(t.origins) - 1 - len(t.spare) }

// Tag records an origin, for the descriptor of a tensor that is about to be put.
func (t *Tensors) Tag(o Origin) uint32 {
	last := len(t.spare) - 1
	if last < 0 {
		t.origins = append(t.origins, o)
		return uint32(len(t.origins) - 1)
	}
	tag := t.spare[last]
	t.spare = t.spare[:last]
	t.origins[tag] = o
	return tag
}

// Origin returns a tensor's entry, which is valid until the next Tag.
func (t *Tensors) Origin(id bookkeeping.ID) *Origin { return &t.origins[t.store.Tag(id)] }

// Collect follows up tensors that were freed, and returns, in the same memory,
// those whose space in the worker's own arena is now free.
func (t *Tensors) Collect(freed []bookkeeping.Freed, giveBack func(source any, shipment uint64)) []bookkeeping.Freed {
	own := 0
	for i := 0; i < len(freed); i++ {
		tag := freed[i].Tag
		if tag == 0 {
			freed[own] = freed[i]
			own++
			continue
		}
		o := &t.origins[tag]
		if o.bytes != 0 {
			freed = t.store.Release(o.bytes, freed)
		}
		if o.Runner != nil {
			o.Runner.drop(o.Resident)
		} else if o.Source != nil {
			giveBack(o.Source, o.Shipment)
		}
		*o = Origin{}
		t.spare = append(t.spare, tag)
	}
	return freed[:own]
}

// keep puts count resident tensors. copies is nil, or has a staged copy of each.
func (t *Tensors) keep(o Origin, count int, copies []bookkeeping.ID, now time.Time) bookkeeping.Hold {
	t.putting = slices.Grow(t.putting[:0], count)[:count] // only their tags are ever set
	for i := range t.putting {
		o.Resident.Position = uint32(i)
		if copies != nil {
			o.bytes = t.store.Hold(t.holder, now, copies[i:i+1])
		}
		t.putting[i].Tag = t.Tag(o)
	}
	return t.store.Put(o.request.holder, now, t.putting)
}

// readable returns the id by which another process can read a tensor, or 0 if
// it has yet to be staged.
func (t *Tensors) readable(id bookkeeping.ID) bookkeeping.ID {
	switch o := t.Origin(id); {
	case o.Runner == nil:
		return id
	case o.bytes != 0:
		return t.store.IDs(o.bytes)[0]
	}
	return 0
}

// cut is the rows of a sharded signal that one rank sends another: from from/over
// of the sender's rows to to/over of them.
type cut struct {
	axis           spec.Axis
	from, to, over int64
	sources        int64
}

// slice gives a holder slices of some staged tensors, and a digest of their shapes.
func (t *Tensors) slice(
	holder bookkeeping.Holder, ids []bookkeeping.ID, c cut, continues bool, now time.Time,
) (bookkeeping.Hold, uint64, error) {
	t.store.Describe(ids, &t.described)
	digest := uint64(len(ids))
	for i := range t.described.List {
		d := &t.described.List[i]
		if len(d.Shape) == 0 {
			return 0, 0, errors.New("it has rank 0, and so no axis to shard")
		}
		rows := d.Shape[0]
		if rows > 1<<40 || rows*c.sources%c.over != 0 {
			return 0, 0, fmt.Errorf("%d ranks of %d rows each do not divide among %d ranks", c.sources, rows, c.over)
		}
		if rows > 0 && d.Size%rows != 0 {
			return 0, 0, fmt.Errorf("a row of %s%v is not a whole number of bytes", d.DType, d.Shape)
		}
		digest = digest*0x100000001b3 ^ uint64(d.DType)
		for _, dim := range d.Shape {
			digest = digest*0x100000001b3 ^ uint64(dim)
		}
		first, last, row := rows*c.from/c.over, rows*c.to/c.over, d.Size/max(rows, 1)
		d.Shape[0], d.Size = last-first, (last-first)*row
		d.Offset, d.Span = d.Offset+first*row, 0
		if d.Size == 0 {
			d.Location = bookkeeping.Location{}
		}
	}
	for i := range ids {
		parent := t.store.Hold(t.holder, now, ids[i:i+1])
		t.described.List[i].Tag = t.Tag(Origin{bytes: parent, Axis: c.axis, Continues: continues})
	}
	return t.store.Put(holder, now, t.described.List), digest, nil
}

// AsShard gives a holder a tensor that has the bytes of id, and joins others as o says.
func (t *Tensors) AsShard(holder bookkeeping.Holder, id bookkeeping.ID, o Origin, now time.Time) bookkeeping.Hold {
	ids := []bookkeeping.ID{id}
	t.store.Describe(ids, &t.described)
	o.bytes = t.store.Hold(t.holder, now, ids)
	t.described.List[0].Tag = t.Tag(o)
	return t.store.Put(holder, now, t.described.List)
}
