// Package sender is the sending side of the protocol, shared by the client
// and by a program that embeds a worker: it describes a batch of passes, and
// follows it from its reservation to its outcome. Its users move the bytes.
package sender

import (
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Message is a pass to send: named tensors, metadata and destinations.
type Message struct {
	// To lists channels, each as "worker/channel". All get the same bytes.
	To []string
	// Key, if not empty, publishes the pass on the sender's worker, in place
	// of whatever had that key.
	Key string

	Tensors  []tensor.Tensor
	Metadata map[string]string

	// TTL, if not zero, fails the pass if it waits that long in a channel, and
	// drops its key after that long. It never takes bytes from a reader.
	TTL time.Duration

	// Stream is the CUstream whose work produces the device tensors. They are
	// read once the work queued on it so far has ended. Zero is the default
	// stream.
	Stream uintptr

	// Traceparent, if not empty, is the W3C traceparent of the trace that the pass belongs to.
	Traceparent string
}

// Source is where the bytes of one tensor come from.
type Source struct {
	Size    int64
	Joined  bool           // it directly follows the source before it
	Device  uint64         // its address, if it is in device memory
	Host    []byte         // its bytes, if they are row-major in host memory
	Strided *tensor.Tensor // if it has strides, in either memory
}

// Batch is the description of some messages. It shares only the tensors' bytes
// with them.
type Batch struct {
	Frame    wire.Send
	Sources  []Source // of all passes, in order
	Bytes    int64
	Span     int64 // what they take when they lie together
	OnDevice bool  // some source is in device memory

	table  wire.Table // the memory of all passes' tables
	moves  []move
	places wire.Places
	to     []string
}

var batches = sync.Pool{New: func() any { return new(Batch) }}

// Describe checks messages and describes them. Release the batch after use.
func Describe(messages []Message) (*Batch, error) {
	b := batches.Get().(*Batch)
	if err := b.describe(messages); err != nil {
		b.Release()
		return nil, err
	}
	return b, nil
}

// Release gives the batch's memory back for reuse.
func (b *Batch) Release() {
	clear(b.Sources)
	clear(b.Frame.Passes)
	*b = Batch{
		Frame:   wire.Send{Passes: b.Frame.Passes[:0]},
		Sources: b.Sources[:0],
		moves:   b.moves[:0],
		places:  b.places,
		to:      b.to[:0],
		table:   wire.Table{Names: b.table.Names[:0], Specs: b.table.Specs[:0]},
	}
	batches.Put(b)
}

func (b *Batch) describe(messages []Message) error {
	if len(messages) == 0 || len(messages) > wire.MaxPasses {
		return wire.Errorf(wire.Invalid, "a batch has %d passes; it must have from 1 to %d",
			len(messages), wire.MaxPasses)
	}
	var size, routes int
	for i := range messages {
		pass, err := b.describePass(&messages[i])
		if err != nil && len(messages) > 1 {
			return fmt.Errorf("pass %d: %w", i, err)
		}
		if err != nil {
			return err
		}
		b.Frame.Passes = append(b.Frame.Passes, pass)
		size += len(pass.Metadata)
		routes += len(pass.To)
	}
	size += len(b.table.Names) + len(b.table.Specs) + len(b.Sources)*wire.PlaceSize
	return wire.CheckBatch(len(b.Sources), routes, size)
}

func (b *Batch) describePass(m *Message) (pass wire.Pass, err error) {
	if m.TTL < 0 {
		return pass, wire.Errorf(wire.Invalid, "the ttl %v is negative", m.TTL)
	}
	b.to = append(b.to, m.To...)
	pass = wire.Pass{To: b.to[len(b.to)-len(m.To):], Key: m.Key, TTL: wire.Microseconds(m.TTL)}
	for _, to := range m.To {
		if err := wire.CheckAddress(to); err != nil {
			return pass, err
		}
	}
	if m.Key != "" {
		if err := wire.CheckName("key", m.Key); err != nil {
			return pass, err
		}
	}
	pass.Traceparent, err = wire.ParseTraceparent(m.Traceparent)
	if err != nil {
		return pass, err
	}
	pass.Metadata, err = wire.EncodeMetadata(m.Metadata)
	if err != nil {
		return pass, err
	}
	names, specs := len(b.table.Names), len(b.table.Specs)
	if err := b.describeTensors(m.Tensors); err != nil {
		return pass, err
	}
	pass.Table = wire.Table{Names: b.table.Names[names:], Specs: b.table.Specs[specs:]}
	return pass, wire.CheckNameCount(pass.Table, len(m.Tensors))
}

func (b *Batch) describeTensors(tensors []tensor.Tensor) error {
	first := len(b.Sources)
	b.Sources = slices.Grow(b.Sources, len(tensors))[:first+len(tensors)]
	table := b.table
	sources := b.Sources[first:]
	var previous tensor.DType
	var previousEnd uint64
	var size, end int64
	for i := range tensors {
		t, source := &tensors[i], &sources[i]
		// Neighbours are mostly alike, and then need no more checking than this.
		if i == 0 || !alike(t, &tensors[i-1], size) {
			var err error
			size, err = t.Size()
			if err != nil {
				return wire.Errorf(wire.Invalid, "%v", err)
			}
		}
		start := t.DevicePtr
		source.Size = size
		switch {
		case size == 0:
		case len(t.Strides) > 0:
			source.Strided = &tensor.Tensor{
				DType: t.DType, Shape: slices.Clone(t.Shape), Strides: slices.Clone(t.Strides), Data: t.Data,
			}
			source.Device = t.DevicePtr
			b.OnDevice = b.OnDevice || t.DevicePtr != 0
		case t.DevicePtr != 0:
			source.Device = t.DevicePtr
			b.OnDevice = true
		default:
			source.Host = t.Data
			start = uint64(reflect.ValueOf(&t.Data[0]).Pointer())
		}
		var flags wire.Flags
		if size > 0 {
			if start == previousEnd && t.DType == previous && source.Strided == nil {
				source.Joined = true
				flags = wire.Joined
			}
			end = wire.Start(end, source.Joined) + size
			previous = t.DType
			previousEnd = start + uint64(size)
		}
		table.AddName(t.Name)
		table.AddSpec(t.DType, t.Shape, flags)
		b.Bytes += size
	}
	b.table = table
	b.Span += wire.Start(end, false)
	return nil
}

// alike reports whether t is a valid row-major tensor of the same type, shape
// and size as before, which is valid.
func alike(t, before *tensor.Tensor, size int64) bool {
	return t.DType == before.DType && len(t.Strides) == 0 && slices.Equal(t.Shape, before.Shape) &&
		(t.DevicePtr != 0 || int64(len(t.Data)) == size)
}
