package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

// control is a measure of what a pass costs beside its bytes.
type control struct {
	name    string
	measure func(context.Context, schedule) ([]Check, error)
}

func (b *bench) controls() []control {
	controls := []control{
		{"latency", b.latency},
		{"passes in flight", b.inFlight},
		{"holds", holds},
		{"cost per tensor", b.scaling},
		{"idle worker", b.idle},
		{"graph steps", graphSteps},
		{"a busy runner", b.runnerBusy},
	}
	if slices.Contains(b.options.Workloads, "decode") { // else the arena is not sized for it
		controls = append(controls, control{"events", b.eventCost})
	}
	return controls
}

// small returns a standard workload that rotates within the sources.
func (b *bench) small(name string) *workload {
	w, _ := parseWorkload(name, len(b.sources.host), nil) // a standard name always parses
	return w
}

func (b *bench) latency(ctx context.Context, s schedule) ([]Check, error) {
	token := b.small("token")
	socket, err := b.pingUnix("echo")
	if err != nil {
		return nil, err
	}
	zmq, err := b.pingZeroMQ()
	if err != nil {
		return nil, err
	}
	s.limit /= 2
	_, times, err := runPath(ctx, s, token, b.e2e, b.e2e.rotate, socket.trial)
	if err != nil {
		return nil, err
	}
	ours, bare := quantile(times, 0.5), quantile(socket.times, 0.5)
	local := atMost("e2e token p50 / Unix round trip", ours/bare, 0.5, "%.1f us, %.1f us", ours, bare)

	socket.times = nil
	_, times, err = runPath(ctx, s, token, b.viaPeer, b.viaPeer.rotate, socket.trial, zmq.trial)
	ours, bare, queued := quantile(times, 0.5), quantile(socket.times, 0.5), quantile(zmq.times, 0.5)
	peer := atMost("peer token p50 / Unix and ZeroMQ round trips", ours/(bare+queued), 1.1,
		"%.1f us, %.1f + %.1f us", ours, bare, queued)
	return []Check{local, peer}, err
}

func (b *bench) inFlight(ctx context.Context, s schedule) ([]Check, error) {
	const depth = 64
	token := b.small("token")
	bulk, err := newChannelPath(b.rig, "bulk", b.a)
	if err == nil {
		err = bulk.send(ctx, nil, map[string]string{manyKey: strconv.Itoa(depth)})
	}
	if err != nil {
		return nil, err
	}
	var messages []client.Message
	for _, tensors := range token.rotation(b.sources, false) {
		messages = append(messages, client.Message{To: bulk.to, Tensors: tensors})
	}
	inBatches := func(size int) trial {
		return func(ctx context.Context) (int, error) {
			return pipeline(ctx, b.producer, slices.Collect(slices.Chunk(messages, size)), depth/size, 8)
		}
	}
	socket, err := b.pingUnix("beside-bulk")
	if err != nil {
		return nil, err
	}
	rates, err := s.alternate(ctx, nil, socket.trial, inBatches(1), inBatches(depth/2))
	if err != nil {
		return nil, err
	}
	trips, singly, batched := rates[0].median(), rates[1].median(), rates[2].median()
	const detail = "%.0f and %.0f a second"
	return []Check{
		atLeast("token, 64 in flight / Unix round trips", singly/trips, 10, detail, singly, trips),
		atLeast("token, 2 batches of 32 / Unix round trips", batched/trips, 10, detail, batched, trips),
	}, nil
}

// pipeline sends the batches a number of times, with depth of them unfinished.
func pipeline(ctx context.Context, p producer, batches [][]client.Message, depth, times int) (passes int, err error) {
	receipts := make([]*client.Receipt, depth)
	total := times * len(batches)
	for i := range total + depth {
		if oldest := receipts[i%depth]; oldest != nil {
			if err := oldest.Done(ctx); err != nil {
				return 0, err
			}
		}
		receipts[i%depth] = nil
		if i < total {
			batch := batches[i%len(batches)]
			receipts[i%depth] = p.Start(context.Background(), batch...)
			passes += len(batch)
		}
	}
	return passes, nil
}

// holds takes and releases a hold on each of 256 tensors, under one lock.
func holds(ctx context.Context, s schedule) ([]Check, error) {
	const tensors, repeats = 256, 256
	var mu sync.Mutex
	store, now := bookkeeping.New(), time.Now()
	holder := store.NewHolder("reader")
	ids := slices.Clone(store.IDs(store.Put(holder, now, make([]bookkeeping.Descriptor, tensors))))
	counts := make(map[bookkeeping.ID]int)
	for _, id := range ids {
		counts[id] = 1
	}
	ours := func(context.Context) (int, error) {
		for range repeats {
			mu.Lock()
			hold := store.Hold(holder, now, ids)
			mu.Unlock()
			mu.Lock()
			store.Release(hold, nil)
			mu.Unlock()
		}
		return repeats, nil
	}
	plain := func(context.Context) (int, error) {
		for i := range 2 * repeats {
			mu.Lock()
			for _, id := range ids {
				counts[id] += 1 - i%2*2
			}
			mu.Unlock()
		}
		return repeats, nil
	}
	rates, err := s.alternate(ctx, nil, ours, plain)
	if err != nil {
		return nil, err
	}
	allocated, err := allocations(ctx, ours)
	fast, slow := rates[0].median(), rates[1].median()
	return []Check{atLeast("256 holds / a locked Go map", fast/slow, 5,
		"%.0f ns, %.0f ns; %d allocations a batch", 1e9/fast, 1e9/slow, allocated/repeats)}, err
}

// scaling stages tensors so small that their number is the whole cost.
func (b *bench) scaling(ctx context.Context, s schedule) ([]Check, error) {
	const few, many, others, size = 256, 25_600, 1_000_000, 64
	empty, errEmpty := b.embed(worker.Config{Name: "scaling0", Device: "cpu", Segment: 8 << 20})
	full, errFull := b.embed(worker.Config{Name: "scaling1", Device: "cpu", Segment: 8<<20 + others*size})
	if err := cmp.Or(errEmpty, errFull); err != nil {
		return nil, err
	}
	tensors := make([]tensor.Tensor, many)
	for i := range tensors {
		tensors[i] = tensor.Tensor{Name: fmt.Sprintf("request.%d", i), DType: tensor.U8, Shape: []int64{size}}
		tensors[i].Data = b.sources.host[2*size*i:][:size]
	}
	for live := 0; live < others; live += many {
		m := client.Message{Key: strconv.Itoa(live), Tensors: tensors[:min(many, others-live)]}
		if err := full.Send(ctx, m); err != nil {
			return nil, err
		}
	}
	stage := func(w *worker.Worker, count int) trial {
		return func(context.Context) (int, error) {
			return count, w.Send(context.Background(), client.Message{Key: "pass", Tensors: tensors[:count]})
		}
	}
	rates, err := s.alternate(ctx, nil, stage(empty, few), stage(empty, many), stage(full, few))
	if err != nil {
		return nil, err
	}
	base, large, crowded := 1e9/rates[0].median(), 1e9/rates[1].median(), 1e9/rates[2].median()
	return []Check{
		atMost("cost per tensor, 25,600 a pass / 256", large/base, 1.5, "%.0f ns, %.0f ns", large, base),
		atMost("cost per tensor, 1,000,000 others live / none", crowded/base, 1.5, "%.0f ns, %.0f ns", crowded, base),
	}, nil
}

func (b *bench) idle(ctx context.Context, s schedule) ([]Check, error) {
	const clients = 16
	for range clients {
		if _, err := b.dial(ctx, b.dir, b.a); err != nil {
			return nil, err
		}
	}
	used := func() time.Duration {
		var t unix.Timespec
		_ = unix.ClockGettime(int32(^b.pidOfA<<3|2), &t) // the process's CPU-time clock
		return time.Duration(t.Nano())
	}
	time.Sleep(50 * time.Millisecond)
	before, start := used(), time.Now()
	if !wait.Sleep(ctx, min(max(s.limit, 300*time.Millisecond), 3*time.Second)) {
		return nil, ctx.Err()
	}
	share := float64(used()-before) / float64(time.Since(start))
	return []Check{atMost("idle worker, % of a core", 100*share, 1, "with %d idle clients and a peer", clients)}, nil
}

// eventCost compares all that a worker does for the events of a pass, their
// publication included, with the time of a decode pass from end to end.
func (b *bench) eventCost(ctx context.Context, s schedule) ([]Check, error) {
	decode := b.small("decode")
	hub := events.New(1)
	defer hub.Close(nil)
	kinds := []wire.EventKind{wire.KindRequestAdmitted, wire.KindRequestExecutionStarted, wire.KindRequestCompleted}
	rates, _, err := runPath(ctx, s, decode, b.e2e, b.e2e.rotate, func(context.Context) (int, error) {
		const passes = 32 // about as many as one publication takes at that rate
		for range passes {
			op, now := new(events.Operation), time.Now()
			hub.Receive(op, events.Pass{Client: "producer", Destinations: 1}, now)
			for _, kind := range kinds {
				hub.Submit(op, kind, now, nil)
			}
		}
		hub.Status()
		return passes, nil
	})
	if err != nil {
		return nil, err
	}
	whole, part := 1e6/rates[0].median(), 1e6/rates[1].median()
	return []Check{atMost("events of a pass / e2e decode", part/whole, 0.03, "%.2f us, %.0f us", part, whole)}, nil
}
