package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// path is one way through the product, with one pass in flight.
type path interface {
	name() string
	begin(context.Context, *workload) error
	// rotate moves each pass of the workload once.
	rotate(context.Context) (passes int, err error)
	// latencies returns, in microseconds, those of the passes since the last call.
	latencies(context.Context) ([]float64, error)
	// end checks that the path moves the right bytes, and frees what it kept.
	end(context.Context) error
}

// stagePath reserves, copies from the device, stamps and frees, all in this
// process: it publishes each pass in place of the oldest.
type stagePath struct {
	*rig
	reader   *client.Client
	overlap  bool // two goroutines take turns, so two passes are in flight
	messages []client.Message
	times    [2][]float64
}

func (p *stagePath) name() string {
	if p.overlap {
		return "overlap"
	}
	return "stage"
}

func (p *stagePath) begin(_ context.Context, w *workload) error {
	p.messages = nil
	for i, tensors := range w.rotation(p.sources, true) {
		p.messages = append(p.messages, client.Message{Key: strconv.Itoa(i % max(w.kept(), 2)), Tensors: tensors})
	}
	return nil
}

func (p *stagePath) rotate(context.Context) (int, error) {
	if !p.overlap {
		return len(p.messages), p.send(0, 1)
	}
	other := make(chan error)
	go func() { other <- p.send(1, 2) }()
	return len(p.messages), errors.Join(p.send(0, 2), <-other)
}

// send sends the first pass and every step-th after it.
func (p *stagePath) send(first, step int) error {
	start := time.Now()
	for i := first; i < len(p.messages); i += step {
		if err := p.embedded.Send(context.Background(), p.messages[i:i+1]...); err != nil {
			return err
		}
		end := time.Now()
		p.times[first] = append(p.times[first], microseconds(end.Sub(start)))
		start = end
	}
	return nil
}

func (p *stagePath) latencies(context.Context) ([]float64, error) {
	times := append(p.times[0], p.times[1]...)
	p.times = [2][]float64{}
	return times, nil
}

func (p *stagePath) end(ctx context.Context) error {
	last := make(map[string][]tensor.Tensor)
	for _, m := range p.messages {
		last[p.embedded.Name()+"/"+m.Key] = m.Tensors
	}
	for address, sent := range last {
		pass, err := p.reader.Fetch(ctx, address)
		if err != nil {
			return err
		}
		if checksum(pass.Tensors(), nil) != checksum(sent, p.sources) {
			err = fmt.Errorf("the bytes staged as %s are not those sent", address)
		}
		if err := errors.Join(err, pass.Close(), p.reader.Drop(ctx, address)); err != nil {
			return err
		}
	}
	return nil
}

// channelPath sends through the producer's worker to a consumer in another process, and
// waits for each pass to be finished.
type channelPath struct {
	*rig
	from     producer
	onDevice bool
	label    string
	to       []string
	pid      int           // of the consumer
	reports  *json.Decoder // what the consumer prints
	passes   [][]tensor.Tensor
	sent     []int64 // wall-clock nanoseconds, which another process can compare
}

func newChannelPath(r *rig, label, worker string) (*channelPath, error) {
	p := &channelPath{rig: r, from: r.producer, onDevice: r.onGPU(), label: label, to: []string{worker + "/" + label}}
	return p, p.startConsumer(r.dir, worker)
}

func (p *channelPath) name() string { return p.label }

func (p *channelPath) send(ctx context.Context, tensors []tensor.Tensor, metadata map[string]string) error {
	// The receipt's wait is cancellable. The send itself is left to end, so that
	// it costs no more than a caller without a deadline pays.
	return p.from.Start(context.Background(), client.Message{To: p.to, Tensors: tensors, Metadata: metadata}).Done(ctx)
}

func (p *channelPath) begin(ctx context.Context, w *workload) error {
	p.passes = w.rotation(p.sources, p.onDevice)
	return p.send(ctx, nil, map[string]string{keepKey: strconv.Itoa(w.kept())})
}

func (p *channelPath) rotate(ctx context.Context) (int, error) {
	for _, tensors := range p.passes {
		p.sent = append(p.sent, time.Now().UnixNano())
		if err := p.send(ctx, tensors, nil); err != nil {
			return 0, err
		}
	}
	return len(p.passes), nil
}

func (p *channelPath) latencies(ctx context.Context) ([]float64, error) {
	if err := p.send(ctx, nil, map[string]string{reportKey: ""}); err != nil {
		return nil, err
	}
	var received []int64
	if err := p.reports.Decode(&received); err != nil {
		return nil, err
	}
	if len(received) != len(p.sent) {
		return nil, fmt.Errorf("%d passes were sent and %d received", len(p.sent), len(received))
	}
	times := make([]float64, len(received))
	for i := range times {
		times[i] = microseconds(time.Duration(received[i] - p.sent[i]))
	}
	p.sent = p.sent[:0]
	return times, nil
}

func (p *channelPath) end(ctx context.Context) error {
	for _, tensors := range p.passes {
		if err := p.send(ctx, tensors, map[string]string{checksumKey: checksum(tensors, p.sources)}); err != nil {
			return err
		}
	}
	return p.send(ctx, nil, map[string]string{keepKey: "0"})
}
