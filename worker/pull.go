package worker

import (
	"cmp"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// source is a range of a Pull that has been checked against its allocation.
type source struct {
	position, size int64
	from           cuda.Ptr
}

// pull copies a client's device memory into the space of its send. Each pull has
// a goroutine and enters the copy stream only when ready, so no producer's slow
// event holds up another's pass.
func (im *importer) pull(f *wire.Pull) {
	p, err := im.w.core.BeginPull(im.w.closing, im.session, f.Send)
	if err != nil {
		im.reply(f.ID, err)
		return
	}
	used, sources, err := im.resolve(f)
	end := func(err error) {
		im.w.core.EndPull(p, err)
		im.reply(f.ID, err)
	}
	if err != nil {
		end(err)
		return
	}
	im.pulling.Go(func() {
		err := im.copyIn(p, used[0].event, sources)
		im.pulls.Add(-1)
		for _, x := range used {
			im.unref(x)
		}
		end(err)
	})
}

// resolve checks a pull, and keeps open the imports that it uses, its event first.
func (im *importer) resolve(f *wire.Pull) (used []*imported, sources []source, err error) {
	last := im.open[f.Event]
	switch {
	case last == nil || last.event == nil:
		return nil, nil, wire.Errorf(wire.Invalid, "event %d has not been imported", f.Event)
	case len(f.Ranges)%wire.RangeSize != 0:
		return nil, nil, wire.Errorf(wire.Invalid, "%d bytes are not a whole number of ranges", len(f.Ranges))
	case im.pulls.Load() >= maxPulls:
		return nil, nil, wire.Errorf(wire.TooLarge, "the client has %d copies waiting, which is the limit", maxPulls)
	}
	used, sources = []*imported{last}, make([]source, len(f.Ranges)/wire.RangeSize)
	var end int64
	for i := range sources {
		r := f.Ranges.At(i)
		x := im.open[r.Import]
		switch {
		case x == nil || x.event != nil:
			return nil, nil, wire.Errorf(wire.Invalid, "allocation %d has not been imported", r.Import)
		case r.Size < 0 || !wire.Within(r.Offset, r.Size, x.size):
			return nil, nil, wire.Errorf(wire.Invalid, "%d bytes at offset %d lie outside an imported allocation of %d",
				r.Size, r.Offset, x.size)
		case r.Position < end || r.Position > wire.MaxBytes:
			return nil, nil, wire.Errorf(wire.Invalid, "the range at position %d is out of order", r.Position)
		}
		if x != last {
			used = append(used, x)
			last = x
		}
		sources[i] = source{r.Position, r.Size, x.base + cuda.Ptr(r.Offset)}
		end = r.Position + r.Size
	}
	for _, x := range used {
		x.users.Add(1)
	}
	im.pulls.Add(1)
	return used, sources, nil
}

func (im *importer) copyIn(p *core.Pull, ready cuda.Event, sources []source) error {
	items, extents, err := p.Space()
	var copies []cuda.Copy
	if err == nil {
		copies, err = im.planPull(sources, items, extents)
		if err != nil {
			return err
		}
		err = ready.Wait(p.Context)
	}
	if cmp.Or(err, p.Context.Err()) == nil {
		im.w.core.Soon(p)
		return deviceError(im.w.device.ToHost(copies))
	} else if p.Context.Err() != nil {
		return wire.Errorf(wire.Cancelled, "the send has ended")
	}
	return deviceError(err)
}

// planPull cuts sources at the edges of the tensors that they fill.
func (im *importer) planPull(sources []source, items []arena.Item, extents []arena.Extent) ([]cuda.Copy, error) {
	copies := make([]cuda.Copy, 0, max(len(sources), len(items)))
	var start int64 // the position of items[0]
	var segment uint32
	var memory []byte
	for _, s := range sources {
		for s.size > 0 {
			for len(items) > 0 && start+items[0].Size <= s.position {
				start += items[0].Size
				items, extents = items[1:], extents[1:]
			}
			if len(items) == 0 {
				return nil, wire.Errorf(wire.Invalid, "a range reaches past the %d bytes of its send", start)
			}
			if extents[0].Segment != segment {
				segment, memory = extents[0].Segment, im.w.memory(extents[0].Segment)
			}
			n := min(s.size, start+items[0].Size-s.position)
			copies = append(copies, cuda.Copy{Host: memory[extents[0].Offset+s.position-start:][:n], Device: s.from})
			s = source{s.position + n, s.size - n, s.from + cuda.Ptr(n)}
		}
	}
	return copies, nil
}
