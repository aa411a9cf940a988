package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/tensor"
)

// writeSized writes a graph in which p feeds q, for the pool's commands, and returns its file's name.
func (p *pool) writeSized(name, memoryP, placeP, memoryQ string) string {
	p.write(name, fmt.Appendf(nil, `
name: %s
inputs: x
walks: {1: [{node: p, memory: %s, inputs: x, outputs: {x: q}}, {node: q, memory: %s, inputs: x, outputs: {x: client}}]}
placement: [{nodes: p, %s}, {nodes: q, labels: cpu}]`, name, memoryP, memoryQ, placeP))
	return name
}

func (p *pool) plan(file string) (plan state.Plan) {
	p.t.Helper()
	require.NoError(p.t, json.Unmarshal([]byte(p.run("graph plan --state state --json "+file)), &plan))
	return plan
}

// awaitLabels waits until the pool can place nodes on some workers, which is after their first reports.
func (p *pool) awaitLabels(workers int) {
	p.await("knows its workers' labels", func(s poolStatus) bool {
		return len(s.Workers) == workers && !slices.ContainsFunc(s.Workers, func(w state.Worker) bool { return w.Posts == nil })
	})
}

func TestAPoolPlacesAGraphOnlyWhereItsMemoryIsFree(t *testing.T) {
	p := newPool(newHost(t), anyPort, "--api "+anyPort)
	a := p.join("a", "--memory", "10GiB")
	p.join("b", "--memory", "6GiB")
	p.awaitLabels(2)
	p.writeSized("first", "5 GB", "labels: cpu", "8GiB")
	require.Regexp(t, `first fits:\n.*\np +- +b +5.0 GiB +1.0 GiB +too little memory is free on "a"\nq +- +a +8.0 GiB +2.0 GiB`,
		p.run("graph plan first --state state"))
	url := regexp.MustCompile(`url=(https://\S+)`).FindStringSubmatch(p.coordinator.stderr.String())[1]
	far := p.another()
	far.write("token", []byte(p.token("--role operator")))
	far.write("first", p.read("first"))
	require.Equal(t, p.run("graph plan first --state state"), far.run("graph plan first --token-file token --pool "+url))
	require.Empty(t, p.status().Instances)
	a.host.write("first", p.read("first"))
	a.host.run("graph deploy first")

	short := `it is 2.0 GiB short of memory: node "q" needs 4.0 GiB on worker "a", where 2.0 GiB is free beside the 8.0 GiB that is promised`
	planned := p.start("graph plan --state state " + p.writeSized("g", "1G", "labels: cpu", "4G"))
	planned.exits(1)
	require.Contains(t, planned.stdout.String(), "g would wait:\n  "+short)
	a.host.write("g", p.read("g"))
	require.Contains(t, a.host.run("graph deploy g"), short)
	require.Contains(t, a.host.run("graph list"), short)
	require.Contains(t, p.run("cluster status --state state"), "g waits: "+short)

	a.host.run("graph remove first")
	a.stamp(nil, "p", "q")
	a.awaitGraphReady()
	require.EqualValues(t, 11, a.stamps("")(), "both nodes fit one worker now")
}

func TestWorkersOfOneMachineOfferItsFreeMemoryOnce(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	p.join("a")
	p.join("b")
	p.awaitLabels(2)
	free := p.plan(p.writeSized("g", "1M", "workers: a", "1M")).Places[0].FreeBytes
	most := fmt.Sprint(free / 4 * 3)
	planned := p.start("graph plan --state state " + p.writeSized("g", most, "workers: a", most))
	planned.exits(1)
	require.Contains(t, planned.stdout.String(), "short of memory")
}

func TestNeighboursShareAHostOrElseTheFastestLink(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	front, _, y := p.join("front", "--memory", "1G"), p.join("x", "--memory", "1G"), p.join("y", "--memory", "1G")
	p.awaitLabels(3)
	p.writeSized("g", "1G", "workers: front", "1G")
	require.Empty(t, p.status().Links)
	require.Equal(t, "x", p.plan("g").Places[1].Worker)

	large := tensor.Tensor{Name: "t", DType: tensor.U8, Shape: []int64{8 * mib}, Data: make([]byte, 8*mib)}
	require.NoError(t, front.dial("producer").Send(soon(t), client.Message{To: []string{"y/in"}, Tensors: []tensor.Tensor{large}}))
	pass, err := y.dial("consumer").Recv(soon(t), "in")
	require.NoError(t, err)
	require.NoError(t, pass.Close())
	p.await("prefers the faster of a measured link and an assumed one", func(s poolStatus) bool {
		var speed, roundTrip float64
		for _, link := range s.Links {
			speed, roundTrip = max(speed, link.BytesPerSecond), max(roundTrip, link.LatencySeconds)
		}
		faster, slower := "x", "y"
		if mib/speed+roundTrip/2 < mib/125e6+0.0005 {
			faster, slower = slower, faster
		}
		place := p.plan("g").Places[1]
		why := fmt.Sprintf("the links to its neighbours are faster from here than from %q", slower)
		return speed > 0 && place.Worker == faster && slices.Contains(place.Reasons, why)
	})

	front.host.member("z", p.token(""), "--memory", "1G").status()
	p.awaitLabels(4)
	place := p.plan("g").Places[1]
	require.Equal(t, "z", place.Worker)
	require.Contains(t, place.Reasons, `more of its neighbours are on this host than on that of "x", "y"`)
}

// layeredGraph streams two items to a split node, which adds the numbers of its layers to each.
const layeredGraph = `
name: g
inputs: x
walks:
  make: [{loop: l, max: 2, body: [{node: emit, inputs: x, outputs: {x: model}}]}]
  use: [{node: model, memory: 12G, layers: 12, stages: 3, inputs: x, carry: seen, outputs: {seen: client}}]
partitions: {maker: make, user: use}
streams: {model.x: {fixed: 1}}
placement: [{nodes: emit, workers: front}, {nodes: model, labels: model}]
`

// layerNumbers stands for the weights of some layers.
type layerNumbers struct {
	numbers []int64
	open    *atomic.Int64 // layers, in all runners
}

func (l *layerNumbers) Close() error {
	l.open.Add(-int64(len(l.numbers)))
	return nil
}

// serveLayers runs layeredGraph's nodes. A stage appends its layers' numbers, and then -1.
func (w *worker) serveLayers(open *atomic.Int64) {
	load := func(_ context.Context, layers client.Layers) (any, error) {
		loaded := &layerNumbers{open: open}
		for layer := layers.Start; layer < layers.Stop; layer++ {
			loaded.numbers = append(loaded.numbers, int64(layer))
			open.Add(1)
		}
		return loaded, nil
	}
	model := func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			input := "seen"
			if task.Layers.Start == 0 {
				input = "x"
			}
			task.Output("seen")
			if in, ok := task.Input(input); ok {
				seen := slices.Concat(valuesOf(in), task.Loaded.(*layerNumbers).numbers, []int64{-1})
				task.Output("seen", numbers("", []int64{int64(len(seen))}, seen...))
			}
		}
		return nil
	}
	emit := func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			task.Output("x", numbers("", nil, 100))
		}
		return nil
	}
	c := w.dial("runner")
	runner := client.Runner{Graph: "g", Nodes: map[string]client.Node{"emit": {Handle: emit}, "model": {Handle: model, Load: load}}}
	background(w.t, func() error { return c.Serve(w.t.Context(), runner) })
}

func TestStagesGetLayersInProportionToTheirWorkersMemory(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	var open atomic.Int64
	join := func(name, memory string) *worker {
		w := p.join(name, "--label", "model", "--memory", memory)
		w.serveLayers(&open)
		return w
	}
	front := p.join("front")
	front.serveLayers(&open)
	join("a", "4G")
	join("b", "8G")
	c := join("c", "12G")
	requireLayers := func(want ...int64) {
		t.Helper()
		s, err := askForStamps(soon(t), front.dial("client"), "")
		require.NoError(t, err)
		defer s.Close()
		for range 2 {
			output, err := s.Next()
			require.NoError(t, err)
			require.Equal(t, want, valuesOf(output.Tensors[0]))
			output.Release()
		}
		eventually(t, "each layer is loaded once", func() (bool, any) { return open.Load() == 12, open.Load() })
	}
	front.host.write("g", []byte(layeredGraph))
	front.host.run("graph deploy g --wait")
	requireLayers(100, 0, 1, -1, 2, 3, 4, 5, -1, 6, 7, 8, 9, 10, 11, -1)

	c.signal(syscall.SIGTERM)
	c.exits(0)
	join("d", "4G")
	p.await("has placed the graph again", func(s poolStatus) bool {
		return slices.Contains(s.Instances[0].Workers, "d") && s.Instances[0].Deployed && s.Instances[0].Prior == nil
	})
	front.awaitGraphReady()
	requireLayers(100, 0, 1, 2, -1, 3, 4, 5, 6, 7, 8, -1, 9, 10, 11, -1)
}
