package runtime

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

var seeds = flag.Int("seeds", 60, "how many random graphs to run in each mode")

// trial is some requests on a random graph.
type trial struct {
	*world
	design *design
	orders []*order
	want   []results
	usage  []figures
}

func newTrial(t *testing.T, seed int, speculate bool) *trial {
	rng := rand.New(rand.NewPCG(uint64(seed), 1))
	d, attempts := newDesign(rng, speculate), map[string]int{}
	file := d.file([]string{"a", "b", "c", "d", "e"})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(file)
		}
	})
	w := newWorld(t, rng, file, func(duty wire.Duty, c call) answer {
		key := fmt.Sprint(duty.Node, c.params, c.loops)
		if attempts[fmt.Sprint(key, c.rank)]++; digest(key, attempts[fmt.Sprint(key, c.rank)])%9 == 0 {
			return answer{outcome: wire.TaskNotYet}
		}
		outputs, stops := d.compute(d.nodes[slices.IndexFunc(d.nodes, func(n *member) bool { return n.name == duty.Node })], c)
		for i := range outputs {
			outputs[i] = append([][]int64{}, outputs[i]...)
		}
		name := fmt.Sprint(duty.Node, "/", c.rank) // each rank of a node counts its steps there
		steps, _ := strconv.Atoi(string(c.resources[name]))
		return answer{outputs: outputs, stops: stops, attached: []wire.Resource{{Name: name, Value: fmt.Append(nil, steps+1)}}}
	})
	w.crowds = rng.IntN(2) == 0
	w.attachAll(1 + rng.IntN(4))
	return &trial{world: w, design: d}
}

func (tr *trial) submit() {
	params, inputs := fmt.Sprint("request ", len(tr.orders)), map[string]value{}
	for _, name := range requestInputs {
		rows := []int64{digest(params, name)}
		for tr.design.sharded[name] && len(rows) < shardRows {
			rows = append(rows, rows[0]+int64(len(rows)))
		}
		inputs[name] = value{[][]int64{rows}, tr.design.sharded[name]}
	}
	o, err := pick(tr.rng, tr.hosts[:2]).submit(wire.Submit{Params: []byte(params)}, inputs)
	require.NoError(tr.t, err)
	want, usage := tr.design.interpret(params, inputs)
	tr.orders, tr.want, tr.usage = append(tr.orders, o), append(tr.want, want), append(tr.usage, usage)
	tr.pause(30)
}

func (tr *trial) pause(most int) {
	for range tr.rng.IntN(most) {
		tr.tick("")
	}
}

// check accepts the failures of the given kinds, after outputs that were right so far.
func (tr *trial) check(excused ...wire.Code) (succeeded int) {
	tr.run()
	for i, o := range tr.orders {
		if o.conductor.dead {
			continue
		} else if !o.ended && o.ticket.link.Listed() && len(excused) > 1 { // no replica is left for it
			o.conductor.rt.Cancel(o.ticket, wire.Errorf(wire.Cancelled, "cancelled"))
		} else if !o.ended {
			for _, h := range tr.hosts {
				tr.t.Logf("worker %s: %+v", h.rt.workerName(h.id), h.rt.Status().Requests)
			}
			tr.t.Fatalf("request %s is stuck", o.ticket.Name)
		}
		if o.failure.Code == "" {
			require.Equal(tr.t, tr.want[i], o.results)
			require.Equal(tr.t, tr.usage[i], figuresOf(o.usage))
			succeeded++
			continue
		}
		require.Contains(tr.t, excused, o.failure.Code, o.failure.Message)
		for name, got := range o.results {
			require.Subset(tr.t, tr.want[i][name], got)
		}
	}
	tr.run()
	tr.requireEmpty()
	return succeeded
}

func figuresOf(u wire.Usage) figures {
	f := figures{}
	for _, t := range u.Tokens {
		f.add("tokens", t.Output, int(t.Tokens))
	}
	for _, s := range u.Streams {
		f.add("items", s.Stream, int(s.Items))
		f.add("consumed", s.Stream, int(s.Consumed))
	}
	for _, r := range u.Resources {
		steps, _ := strconv.Atoi(string(r.Value))
		f.add("resource", r.Name, steps)
	}
	return f
}

func forEachSeed(t *testing.T, test func(tr *trial)) {
	for _, speculate := range []bool{false, true} {
		var speculated, discarded uint64
		for seed := range *seeds {
			if !t.Run(fmt.Sprintf("speculate=%t,seed=%d", speculate, seed), func(t *testing.T) {
				tr := newTrial(t, seed, speculate)
				test(tr)
				for _, h := range tr.hosts {
					speculated, discarded = speculated+h.rt.counters.speculated, discarded+h.rt.counters.discarded
				}
			}) {
				return
			}
		}
		t.Logf("speculate=%t: %d tasks were built ahead, and %d of them discarded", speculate, speculated, discarded)
		require.Equal(t, []bool{speculate, speculate}, []bool{speculated > discarded, discarded > 0})
	}
}

func TestRuntimeAgreesWithTheReference(t *testing.T) {
	t.Parallel()
	forEachSeed(t, func(tr *trial) {
		for range 5 {
			tr.submit()
		}
		require.Equal(tr.t, 5, tr.check())
		tr.requireLockstep()
	})
}

// requireLockstep checks that every rank ran exactly its leader's batches.
func (w *world) requireLockstep() {
	for _, stage := range w.graph.Stages {
		for _, group := range stage.Replicas {
			batches := func(rank int) []string {
				return w.hosts[group[rank]].rt.runners[stage.Names[0]].Owner.(*process).batches
			}
			for rank := range group {
				require.Equal(w.t, batches(0), batches(rank))
			}
		}
	}
}

func TestCancellingAtAnyPointLeavesNothing(t *testing.T) {
	t.Parallel()
	forEachSeed(t, func(tr *trial) {
		for range 5 {
			tr.submit()
		}
		for _, o := range tr.orders[:3] {
			tr.pause(200)
			o.conductor.rt.Cancel(o.ticket, wire.Errorf(wire.Cancelled, "cancelled"))
			o.conductor.rt.Cancel(o.ticket, wire.Errorf(wire.Internal, "twice"))
		}
		require.GreaterOrEqual(tr.t, tr.check(wire.Cancelled), 2)
		tr.requireLockstep()
	})
}

func TestLosingARunnerOrAWorkerLeavesNothing(t *testing.T) {
	t.Parallel()
	forEachSeed(t, func(tr *trial) {
		for range 4 {
			tr.submit()
		}
		tr.pause(200)
		if h := pick(tr.rng, tr.hosts); len(h.runners) > 0 && tr.rng.IntN(2) == 0 {
			p := pick(tr.rng, h.runners)
			p.kill()
			tr.pause(50)
			h.attach(2, slices.Sorted(maps.Keys(p.runner.limits))...)
		} else {
			h.kill()
		}
		tr.check(wire.Lost, wire.Cancelled)
	})
}
