package worker_test

import (
	"bytes"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/native/fake"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

const (
	exported = 2 * mib
	// The imports that a producer begins with.
	memoryID, eventID = 1, 2
)

// producer is a raw client that has imported an exporter's memory and event.
type producer struct {
	*raw
	exporter *fake.Exporter
	lastID   uint64
}

// startWithProducer returns nil in the parent of the process that runs the test.
func startWithProducer(t *testing.T) (*rig, *producer) {
	if !fake.OnDevice(t) {
		return nil, nil
	}
	exporter := fake.NewExporter(t, exported)
	a := startOnGPU(t)
	return a, a.producer(exporter)
}

func (r *rig) producer(exporter *fake.Exporter) *producer {
	p := &producer{raw: r.raw(), exporter: exporter}
	require.NoError(r.t, p.request(p.newImport(false)))
	require.NoError(r.t, p.request(p.newImport(true)))
	return p
}

func (p *producer) newID() uint64 {
	p.lastID++
	return p.lastID
}

func (p *producer) newImport(event bool) *wire.Import {
	handle := p.exporter.Memory
	if event {
		handle = p.exporter.Event
	}
	return &wire.Import{ID: p.newID(), Handle: handle[:], Event: event, DeviceUUID: p.welcome.DeviceUUID}
}

// request sends frames, and returns the error of the next reply.
func (p *producer) request(frames ...wire.Frame) error {
	p.t.Helper()
	return ask[*wire.Reply](p.raw, frames...).Error.Err()
}

// begin offers a pass of tensors t0, t1 and so on, and returns its id.
func (p *producer) begin(sizes ...int64) uint64 {
	pass := wire.Pass{To: []string{"a/in"}}
	for i, size := range sizes {
		pass.Table.AddName(fmt.Sprint("t", i))
		pass.Table.AddSpec(tensor.U8, []int64{size}, 0)
	}
	id := p.newID()
	p.Post(&wire.Send{ID: id, Passes: []wire.Pass{pass}, Pulled: true})
	return id
}

func (p *producer) pull(send uint64, ranges ...wire.Range) *wire.Pull {
	f := &wire.Pull{ID: p.newID(), Send: send, Event: eventID}
	for _, r := range ranges {
		f.Ranges = f.Ranges.Add(r)
	}
	return f
}

// stuck begins a send whose pull waits for an event that outlasts the test.
func (p *producer) stuck() uint64 {
	p.exporter.Fill(2*waitLimit, 1)
	send := p.begin(4096)
	p.handled(p.pull(send, part(0, 0, 4096)))
	return send
}

func part(position, offset, size int64) wire.Range {
	return wire.Range{Position: position, Import: memoryID, Offset: offset, Size: size}
}

func (r *rig) awaitImports(count int) {
	r.t.Helper()
	require.Eventually(r.t, func() bool { return r.Status().Device.Imports == count }, waitLimit, time.Millisecond)
}

// awaitNothingLeft waits until a client that has gone has left no trace.
func (r *rig) awaitNothingLeft() {
	r.t.Helper()
	r.awaitImports(0)
	r.awaitUse(0, 0)
	require.Zero(r.t, r.Status().PassesStaged)
}

func TestPullWaitsForItsEventAndFillsTensors(t *testing.T) {
	a, p := startWithProducer(t)
	if a == nil {
		return
	}
	p.exporter.Fill(20*time.Millisecond, 7)
	send := p.begin(0, 100, 0, 5000, 1)
	require.NoError(t, p.request(p.pull(send, part(0, 3, 150), part(150, 0, 0))))
	require.NoError(t, p.request(p.pull(send, part(150, exported-4951, 4951))))
	require.NoError(t, ask[*wire.Progress](p.raw, &wire.Commit{ID: send}).Error.Err())
	var want []tensor.Tensor
	for i, size := range []int{0, 100, 0, 5000, 1} {
		want = append(want, hostTensor(fmt.Sprint("t", i), bytes.Repeat([]byte{7}, size)))
	}
	a.expect(a.dial(), "in", want...)
	require.Error(t, p.request(p.pull(send, part(0, 0, 1))), "the send is committed")
	a.awaitUse(0, 0)
}

func TestBadPullsFailTheirSendAndNoMore(t *testing.T) {
	a, p := startWithProducer(t)
	if a == nil {
		return
	}
	ranges := func(list ...wire.Range) func(*wire.Pull) {
		return func(f *wire.Pull) { f.Ranges = p.pull(0, list...).Ranges }
	}
	for _, c := range []struct {
		cause string
		spoil func(*wire.Pull)
	}{
		{"outside", ranges(part(0, exported-99, 100))},
		{"outside", ranges(part(0, -1, 100))},
		{"outside", ranges(part(0, 100, -1))},
		{"outside", ranges(part(0, math.MaxInt64, 2))},
		{"outside", ranges(part(0, 2, math.MaxInt64))},
		{"outside", ranges(part(0, math.MinInt64, math.MinInt64))},
		{"out of order", ranges(part(-1, 0, 10))},
		{"out of order", ranges(part(0, 0, 10), part(9, 0, 10))},
		{"out of order", ranges(part(math.MaxInt64, 0, 10))},
		{"past the 100 bytes", ranges(part(0, 0, 101))},
		{"past the 100 bytes", ranges(part(0, 0, 50), part(100, 0, 1))},
		{"allocation 999 has not", ranges(part(0, 0, 1), wire.Range{Position: 1, Import: 999, Size: 1})},
		{"allocation 2 has not", ranges(wire.Range{Import: eventID, Size: 1})},
		{"event 999 has not", func(f *wire.Pull) { f.Event = 999 }},
		{"event 1 has not", func(f *wire.Pull) { f.Event = memoryID }},
		{"whole number", func(f *wire.Pull) { f.Ranges = f.Ranges[1:] }},
	} {
		send := p.begin(100)
		pull := p.pull(send, part(0, 0, 100))
		c.spoil(pull)
		err := p.request(pull)
		require.ErrorIs(t, err, wire.Invalid)
		require.ErrorContains(t, err, c.cause)
		p.handled(&wire.Commit{ID: send})
	}
	require.ErrorIs(t, p.request(p.pull(999, part(0, 0, 1))), wire.Cancelled)
	require.NoError(t, p.request(&wire.Unimport{ID: p.newID(), Import: memoryID}))
	a.awaitNothingLeft()
}

func TestBadImportsAreRefused(t *testing.T) {
	a, p := startWithProducer(t)
	if a == nil {
		return
	}
	other := "GPU-00000000-0000-0000-0000-000000000001"
	for cause, spoil := range map[string]func(*wire.Import){
		"on " + other + `, but worker "a" runs on ` + p.welcome.DeviceUUID: func(f *wire.Import) { f.DeviceUUID = other },
		"is on GPU, but":   func(f *wire.Import) { f.DeviceUUID = "GPU" },
		"64 bytes, not 63": func(f *wire.Import) { f.Handle = f.Handle[1:] },
		"id 2 is in use":   func(f *wire.Import) { f.ID = eventID },
		"import another":   func(f *wire.Import) { f.Handle = make([]byte, 64) },
	} {
		f := p.newImport(false)
		spoil(f)
		require.ErrorContains(t, p.request(f), cause)
	}
	f := p.newImport(false)
	f.DeviceUUID = "MIG-" + strings.ToUpper(f.DeviceUUID[4:])
	require.NoError(t, p.request(f), "only the digits count")
	require.NoError(t, p.request(&wire.Unimport{ID: p.newID(), Import: 999}))

	onCPU := start(t, worker.Config{}).raw()
	require.ErrorContains(t, ask[*wire.Reply](onCPU, f).Error, "CPU mode")
	p.Close()
	a.awaitNothingLeft()
}

func TestImportsAndPullsAreBoundedForEachClient(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	exporter := fake.NewExporter(t, exported)
	a := startOnGPU(t)
	p := a.producer(exporter)
	for event, limit := range map[bool]int{false: 256, true: 1024} {
		for range limit - 1 {
			require.NoError(t, p.request(p.newImport(event)))
		}
		last := p.lastID
		require.ErrorIs(t, p.request(p.newImport(event)), wire.TooLarge)
		p.Post(&wire.Unimport{Import: last})
		require.NoError(t, p.request(p.newImport(event)), "what was closed before no longer counts")
	}
	other := a.producer(exporter)

	other.begin(8 * mib)
	other.handled()
	send := p.begin(1) // waits for space
	for range 4096 {
		p.Post(p.pull(send))
	}
	p.handled()
	require.ErrorIs(t, p.request(p.pull(p.begin(1))), wire.TooLarge)
	p.Close()
	other.Close()
	a.awaitNothingLeft()
}

func TestSpaceAndImportsOutliveAWaitingPull(t *testing.T) {
	a, p := startWithProducer(t)
	if a == nil {
		return
	}
	send, unimport := p.stuck(), &wire.Unimport{ID: p.newID(), Import: memoryID}
	require.Zero(t, ask[*wire.Reply](p.raw, unimport, &wire.Inspect{}).ID, "the import is in use")
	a.awaitImports(1)
	a.awaitUse(0, 4096)

	p.Post(&wire.Abort{ID: send})
	answers := map[bool]error{}
	for range 2 {
		reply := ask[*wire.Reply](p.raw)
		answers[reply.ID == unimport.ID] = reply.Error.Err()
	}
	require.NoError(t, answers[true])
	require.ErrorIs(t, answers[false], wire.Cancelled)
	a.awaitNothingLeft()
}

func TestEndsDuringAPullPublishNothing(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *producer, uint64){
		"early commit": func(t *testing.T, p *producer, send uint64) {
			require.ErrorContains(t, ask[*wire.Bye](p.raw, &wire.Commit{ID: send}).Error, "before its pulls were answered")
		},
		"EOF":   func(*testing.T, *producer, uint64) {},
		"death": func(_ *testing.T, p *producer, _ uint64) { p.exporter.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			a, p := startWithProducer(t)
			if a == nil {
				return
			}
			end(t, p, p.stuck())
			p.Close()
			a.awaitNothingLeft()

			device, host := a.onDevice(2, 100, 200)
			require.NoError(t, a.Send(a.ctx, to("a/in", device...)))
			a.expect(a.dial(), "in", host...)
		})
	}
}

func TestWorkerClosesDuringAPull(t *testing.T) {
	a, p := startWithProducer(t)
	if a == nil {
		return
	}
	p.stuck()
	require.NoError(t, a.Close())
}
