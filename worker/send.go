package worker

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type (
	// Message is a client.Message. Its tensors may be in device memory, and are
	// then read once the work queued so far on its Stream has ended.
	Message = sender.Message
	// Receipt is a client.Receipt.
	Receipt = sender.Receipt
)

// Send is client.Client.Send for the program that embeds the worker, and
// returns the same errors. All device tensors of the batch move with one
// submission and one synchronisation.
func (w *Worker) Send(ctx context.Context, messages ...Message) error {
	return w.send(ctx, messages, wire.Send{}).Accepted(context.Background())
}

// TrySend is Send, but fails rather than wait for a channel or the arena to
// drain.
func (w *Worker) TrySend(ctx context.Context, messages ...Message) error {
	return w.send(ctx, messages, wire.Send{NoWait: true}).Accepted(context.Background())
}

// Start is Send without the wait, so that the program's next step overlaps the
// copy. The tensors' bytes must not change until the receipt's Staged returns.
func (w *Worker) Start(ctx context.Context, messages ...Message) *Receipt {
	return w.send(ctx, messages, wire.Send{WantDone: true})
}

// send takes the fields NoWait and WantDone from options.
func (w *Worker) send(ctx context.Context, messages []Message, options wire.Send) *Receipt {
	if err := ctx.Err(); err != nil {
		return w.sender.Refused(err)
	}
	if !w.enter() {
		return w.sender.Refused(w.errClosed())
	}
	s := stagings.Get().(*staging)
	s.w = w
	if err := s.prepare(messages); err != nil {
		s.end()
		return w.sender.Refused(err)
	}
	s.batch.Frame.NoWait, s.batch.Frame.WantDone = options.NoWait, options.WantDone
	receipt := w.sender.Begin(ctx, s.batch, false)
	if options.WantDone {
		go s.run(ctx, receipt)
	} else {
		s.run(ctx, receipt)
	}
	return receipt
}

// post gives the core a frame of the embedding program.
func (w *Worker) post(f wire.Frame) {
	if w.enter() {
		defer w.running.Done()
		if err := w.core.Handle(w.session, f); err != nil {
			panic("worker: the embedded sender broke the protocol: " + err.Error())
		}
	}
}

// embedded is the core's outbox for the embedding program.
type embedded struct{ sender *sender.Sender }

func (e embedded) Queue(f wire.Frame, _ *os.File) { e.sender.Handle(f) }
func (embedded) Flush()                           {}

// staging is one batch on its way into the arena.
type staging struct {
	w       *Worker
	batch   *sender.Batch
	streams []uintptr
	events  []cuda.Event
	copies  []cuda.Copy
	err     error // from listing them
}

var stagings = sync.Pool{New: func() any { return new(staging) }}

// prepare describes the batch, and marks the work that produces it.
func (s *staging) prepare(messages []Message) (err error) {
	s.batch, err = sender.Describe(messages)
	if err != nil || !s.batch.OnDevice {
		return err
	}
	for i := range messages {
		if stream := messages[i].Stream; !slices.Contains(s.streams, stream) {
			event, err := s.w.device.Record(cuda.Stream(stream))
			if err != nil {
				return err
			}
			s.streams, s.events = append(s.streams, stream), append(s.events, event)
		}
	}
	return nil
}

func (s *staging) run(ctx context.Context, receipt *Receipt) {
	defer s.end()
	s.w.sender.Write(ctx, receipt, s.fill)
}

func (s *staging) fill(ctx context.Context, target sender.Target) error {
	target.Segment, target.CopyHost, target.AddDevice = s.w.memory, cpu.CopyAndNotify, s.add
	if err := s.batch.Fill(ctx, target); err != nil || s.err != nil {
		return cmp.Or(err, s.err)
	}
	for _, event := range s.events {
		if err := event.Wait(ctx); err != nil {
			return err
		}
	}
	if len(s.copies) > 0 {
		target.Soon()
	}
	if err := s.w.device.ToHost(s.copies); err != nil {
		s.w.events.Note(wire.KindResourceComputeFailure, events.Say(err.Error()))
		return err
	}
	target.Copied.Store(s.batch.Bytes)
	return nil
}

func (s *staging) add(dst []byte, src *sender.Source) {
	s.copies = append(s.copies, cuda.Copy{})
	c := &s.copies[len(s.copies)-1]
	c.Host, c.Device = dst, cuda.Ptr(src.Device)
	if t := src.Strided; t != nil && s.err == nil {
		c.Pattern, s.err = cuda.NewPattern(t.DType.Bits()/8, t.Shape, t.Strides)
	}
}

func (s *staging) end() {
	for _, event := range s.events {
		event.Release()
	}
	if s.batch != nil {
		s.batch.Release()
	}
	s.w.running.Done()
	*s = staging{streams: s.streams[:0], events: s.events[:0], copies: s.copies[:0]}
	stagings.Put(s)
}
