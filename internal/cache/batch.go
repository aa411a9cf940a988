package cache

import (
	"bytes"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Many entries enter the arena as one pass, a batch, in which entry N's tensors are named "N/name".

// part is one entry of a batch.
type part struct {
	pass *core.Pass
	ids  []bookkeeping.ID
}

// split returns the entries of a batch. They last as long as its hold.
func (f *Feature) split(ca *cache, batch core.Hold) (parts []part, _ error) {
	ids, tensors := slices.Clone(f.c.Holds.IDs(batch)), batch.Pass.Layout.Tensors
	var table wire.Table
	for len(tensors) > 0 {
		prefix, count := strconv.Itoa(len(parts))+"/", 0
		table.Names, table.Specs = table.Names[:0], table.Specs[:0]
		for ; count < len(tensors) && strings.HasPrefix(tensors[count].Name, prefix); count++ {
			t := &tensors[count]
			table.AddName(t.Name[len(prefix):])
			table.AddSpec(t.DType, t.Shape, 0)
		}
		if count == 0 {
			return nil, wire.Errorf(wire.Invalid, "tensor %.200q is not of entry %d", tensors[0].Name, len(parts))
		}
		pass, err := ca.passFor(table)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part{pass, ids[:count]})
		ids, tensors = ids[count:], tensors[count:]
	}
	return parts, nil
}

func (ca *cache) passFor(table wire.Table) (*core.Pass, error) {
	if ca.last != nil {
		if last := ca.last.Layout.Table; bytes.Equal(last.Names, table.Names) && bytes.Equal(last.Specs, table.Specs) {
			return ca.last, nil
		}
	}
	layout, err := wire.ParseLayout(table)
	if err != nil {
		return nil, err
	}
	ca.last = &core.Pass{Layout: layout}
	return ca.last, nil
}

// join returns the layout of a batch of the leading passes that take at most so many bytes, and their
// number. That is zero if there can be no such batch.
func join(passes []*core.Pass, most int64) (_ *wire.Layout, count int) {
	var table wire.Table
	var tensors, description int
	for _, pass := range passes {
		layout, prefix := pass.Layout, strconv.Itoa(count)+"/"
		most -= layout.Span
		tensors += len(layout.Tensors)
		description += layout.DescriptionSize(nil) + len(prefix)*len(layout.Tensors)
		if most < 0 || wire.CheckBatch(tensors, 1, description) != nil {
			break
		}
		for i := range layout.Tensors {
			table.AddName(prefix + layout.Tensors[i].Name)
		}
		table.Specs = append(table.Specs, layout.Table.Specs...)
		count++
	}
	layout, err := wire.ParseLayout(table)
	if err != nil {
		return nil, 0
	}
	return layout, count
}

// fill reserves space for a batch without waiting for any, and has read fill it without the lock.
// It then calls done with the batch's entries, of which there are none after a failure.
func (f *Feature) fill(ca *cache, layout *wire.Layout, read func(context.Context, [][]byte) error, done func([]part)) {
	c, space := f.c, new(core.Space)
	space.Add(layout)
	filled := func(err error) {
		batch := c.Holds.Stamp(c.Holds.Transit, &core.Pass{Layout: layout}, space.Extents)
		var parts []part
		if err == nil {
			parts, err = f.split(ca, batch)
		}
		if err != nil {
			c.Log.Warn("entries of a cache could not be read", "cache", ca.status.Name, "cause", err)
		}
		done(parts)
		c.Holds.Release(batch)
	}
	reserved := func(why wire.Error) {
		if why.Code != "" {
			done(nil)
			return
		}
		var err error
		runs := c.Memory.Runs(space)
		c.Go(func(ctx context.Context) { err = read(ctx, runs) }, func() { filled(err) })
	}
	if c.Memory.TryReserve(space) {
		reserved(wire.Error{})
	} else {
		c.Memory.ReserveAsync(space, true, reserved)
	}
}

// Route takes the batch of a put.
func (f *Feature) Route(pass core.Outgoing) (core.Target, error) {
	put, ok := pass.Enclosed.(*wire.CachePut)
	if !ok {
		return core.Target{}, nil
	}
	if err := wire.CheckCacheKeys(put.Cache, put.Keys); err != nil {
		return core.Target{}, err
	}
	// In a lane of its own, a put waits behind no other.
	own := wire.Address{Worker: f.c.Name, Name: "cache put " + strconv.FormatUint(f.c.NextID(), 10)}
	return core.Target{
		Lane:        core.Lane{Address: own, Kind: core.KeyLane},
		Destination: func(r *core.Route) { r.Settle(wire.AsError(f.put(put, r.Tensors()))) },
	}, nil
}

func (f *Feature) put(put *wire.CachePut, batch core.Hold) error {
	ca, err := f.open(put.Cache)
	if err != nil {
		return err
	}
	parts, err := f.split(ca, batch)
	if err != nil {
		return err
	}
	if len(put.Sent) != len(put.Keys) || bytes.Count(put.Sent, []byte{1}) != len(parts) {
		return wire.Errorf(wire.Invalid, "the %d entries of a put do not match its keys", len(parts))
	}
	for i, key := range slices.Backward(put.Keys) {
		if put.Sent[i] == 1 {
			f.insertIfWithinBudget(ca, key, parts[len(parts)-1])
			parts = parts[:len(parts)-1]
		} else if e := ca.entries[string(key)]; e != nil {
			f.touch(e)
		}
	}
	return nil
}

// insertIfWithinBudget drops an entry that is above the budget by itself, which would go only after all others.
func (f *Feature) insertIfWithinBudget(ca *cache, key []byte, p part) {
	if p.pass.Layout.Span > f.config.Budget {
		ca.status.Evictions++
	} else {
		f.insert(ca, key, p)
	}
}
