package state

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/spec"
)

// offering adds workers, each given as NAME@HOST=GIB.
func offering(t *testing.T, s *State, workers ...string) *State {
	for _, worker := range workers {
		var name string
		var profile Profile
		_, err := fmt.Sscan(strings.NewReplacer("@", " ", "=", " ").Replace(worker), &name, &profile.Host, &profile.OfferedBytes)
		require.NoError(t, err)
		profile.OfferedBytes <<= 30
		s = apply(t, joined(t, s, name, post("gpu", name)), ProfileUpdated{name, profile})
	}
	return s
}

// chain is a graph in which node p feeds node q. Each is given as its own keys, and those of its placement.
func chain(t *testing.T, name, p, placeP, q, placeQ string) *spec.Graph {
	g, err := spec.Compile(name, fmt.Appendf(nil, `{name: %s, inputs: x,
  walks: {w: [{node: p, inputs: x, outputs: {x: q}, %s}, {node: q, inputs: x, %s}]},
  placement: [{nodes: p, %s}, {nodes: q, %s}]}`, name, p, q, placeP, placeQ))
	require.NoError(t, err)
	return g
}

func sized(t *testing.T, name string, p, q int) *spec.Graph {
	return chain(t, name, fmt.Sprint("memory: ", p, "G"), "labels: gpu", fmt.Sprint("memory: ", q, "G"), "labels: gpu")
}

// settle runs the sagas until they have nothing more to do.
func settle(t *testing.T, s *State, sagas *Sagas) *State {
	for range 100 {
		events := sagas.Next(s, []string{"life"}, epoch)
		require.Equal(t, events, sagas.Next(s, []string{"life"}, epoch), "the leader asks twice")
		if events == nil {
			return s
		}
		s = apply(t, s, events...)
	}
	panic("the sagas do not end")
}

func deploy(t *testing.T, s *State, g *spec.Graph) *State {
	events, err := s.Deploy(g, "", true, epoch)
	require.NoError(t, err)
	return settle(t, apply(t, s, events...), new(Sagas))
}

func waits(s *State, name string) string {
	return strings.Join(s.Instances[name].Waits(s.Workers), "\n")
}

func TestAGraphThatDoesNotFitWaitsAndSaysByHowMuch(t *testing.T) {
	sagas := new(Sagas)
	s := deploy(t, offering(t, new(State), "a@1=10", "b@2=6"), sized(t, "g", 5, 8))
	require.Equal(t, "b a", placed(s, "g"))
	require.Empty(t, s.Instances["g"].Takers)

	s = settle(t, deploy(t, s, sized(t, "h", 1, 4)), sagas)
	require.Equal(t, `it is 2.0 GiB short of memory: node "q" needs 4.0 GiB on worker "a", where 2.0 GiB is free `+
		"beside the 8.0 GiB that is promised", waits(s, "h"))
	require.Empty(t, placed(s, "h"))
	s = settle(t, offering(t, s, "c@3=3"), sagas)
	require.Contains(t, waits(s, "h"), "it is 1.0 GiB short")
	s = settle(t, apply(t, s, InstanceDeleted{"g"}), sagas)
	require.Equal(t, []any{"a a", "", true}, []any{placed(s, "h"), s.Instances["h"].Shortfall, s.Instances["h"].Active})

	s = offering(t, s, "b@2=1")
	s = settle(t, apply(t, s, WorkerStateChanged{"a", "a", Left}), sagas)
	require.Contains(t, waits(s, "h"), "it is 1.0 GiB short", "it cannot be placed again")
	s = settle(t, offering(t, s, "a@1=10"), sagas)
	require.Equal(t, []string{"a a", ""}, []string{placed(s, "h"), s.Instances["h"].Shortfall})
}

func TestNamedWorkersMustHaveTheMemoryToo(t *testing.T) {
	s := deploy(t, new(State), chain(t, "g", "memory: 8G", "workers: a", "", "workers: b"))
	require.Equal(t, "worker \"a\" is not in the pool\nworker \"b\" is not in the pool", waits(s, "g"))
	s = settle(t, offering(t, s, "a@1=7", "b@1=100"), new(Sagas))
	require.Contains(t, waits(s, "g"), "1.0 GiB short")
	require.False(t, s.Instances["g"].Deployed)
	s = settle(t, offering(t, s, "a@1=8"), new(Sagas))
	require.True(t, s.Instances["g"].Deployed)
	require.Equal(t, "b b", placed(deploy(t, s, sized(t, "h", 1, 1)), "h"))
}

func TestAReplacementNeedsOnlyWhatItAdds(t *testing.T) {
	s := deploy(t, offering(t, new(State), "a@1=10", "b@2=10"), sized(t, "g", 8, 8))
	require.Equal(t, "a b", placed(deploy(t, s, sized(t, "g", 10, 9)), "g"))
	swapped := deploy(t, s, chain(t, "g", "memory: 8G", "labels: b", "memory: 8G", "labels: a"))
	require.Contains(t, waits(swapped, "g"), "its replacement waits: it is 12 GiB short", "both instances run for a while")
	require.Contains(t, waits(deploy(t, swapped, sized(t, "h", 3, 1)), "h"), "1.0 GiB short", "the old one keeps its memory")
}

func TestWorkersThatShareAMemoryOfferItOnce(t *testing.T) {
	s := offering(t, new(State), "a@1=0", "b@1=0")
	s = apply(t, s, ProfileUpdated{"a", Profile{OfferedBytes: 10 << 30, MemoryID: "m"}}, ProfileUpdated{"b", Profile{OfferedBytes: 9 << 30, MemoryID: "m"}})
	require.Contains(t, waits(deploy(t, s, sized(t, "g", 6, 6)), "g"), "it is 2.0 GiB short")
}

func TestNeighboursPreferOneHostAndThenTheFastestLink(t *testing.T) {
	s := offering(t, new(State), "a@1=8", "b@2=8", "c@3=8", "d@4=8")
	link := func(from, to string, speed float64) Event {
		return EdgeSet{Edge{From: from, To: to, BytesPerSecond: speed, LatencySeconds: 1e-3}}
	}
	s = apply(t, s, link("a", "b", 1e6), link("d", "b", 1e10), link("a", "c", 1e9))
	plan := s.Plan(sized(t, "g", 8, 8))
	require.Equal(t, "b d", placed(deploy(t, s, sized(t, "g", 8, 8)), "g"))
	require.Equal(t, Place{Nodes: []string{"q"}, Worker: "d", MemoryBytes: 8 << 30, Reasons: []string{
		`too little memory is free on "b"`, `the links to its neighbours are faster from here than from "a", "c"`,
	}}, plan.Places[1])

	require.Equal(t, "a a", placed(deploy(t, s, sized(t, "g", 4, 4)), "g"))
	unsized := chain(t, "g", "", "labels: gpu", "", "labels: gpu")
	require.Equal(t, "b d", placed(deploy(t, s, unsized), "g"), "nodes of unknown size do not share a worker")
	s = offering(t, s, "e@3=8")
	require.Equal(t, "c e", placed(deploy(t, s, sized(t, "g", 8, 8)), "g"))
	require.Equal(t, "c e", placed(deploy(t, s, unsized), "g"))
}

func TestStagesGetLayersInProportionAndKeepThem(t *testing.T) {
	split := func(memory string) *spec.Graph {
		return chain(t, "g", "layers: 30, stages: 3, memory: "+memory, "labels: gpu", "", "workers: z")
	}
	s := offering(t, joined(t, new(State), "z", post()), "a@1=10", "b@1=20")
	require.Equal(t, []string{`node "p" needs 3 workers with labels [gpu], and finds only 2`}, s.Plan(split("30G")).Waits)
	s = offering(t, s, "c@1=30")
	require.Contains(t, s.Plan(split("90G")).Waits[0], "it is 30 GiB short")
	s = deploy(t, s, split("30G"))
	require.Equal(t, []int{5, 10, 15}, s.Instances["g"].Placement().Layers)
	s = deploy(t, s, chain(t, "h", "memory: 14G", "workers: c", "", "workers: z"))
	require.Equal(t, []int{5, 10, 15}, deploy(t, s, split("30720M")).Instances["g"].Placement().Layers)
	require.Equal(t, []int{7, 13, 10}, deploy(t, apply(t, s, InstanceDeleted{"g"}), split("30G")).Instances["g"].Placement().Layers)
}

func TestNoHistoryPromisesMoreThanIsOffered(outer *testing.T) {
	rapid.Check(outer, func(t *rapid.T) {
		names := []string{"a", "b", "c"}
		s, sagas := offering(outer, new(State), "a@1=6", "b@1=9", "c@2=12"), &Sagas{Silence: time.Hour}
		for range 12 {
			graph, worker := rapid.SampledFrom([]string{"f", "g", "h"}).Draw(t, ""), rapid.SampledFrom(names).Draw(t, "")
			memory := func() string { return fmt.Sprint("memory: ", rapid.IntRange(1, 8).Draw(t, ""), "G") }
			switch rapid.IntRange(0, 5).Draw(t, "step") {
			case 0:
				s = apply(outer, s, InstanceDeleted{graph})
			case 1:
				s = apply(outer, s, WorkerStateChanged{worker, worker, Left})
			case 2:
				s = offering(outer, s, fmt.Sprint(worker, "@1=", 6+3*slices.Index(names, worker)))
			case 3:
				s = deploy(outer, s, chain(outer, graph, memory(), "workers: "+worker, memory(), "labels: gpu, replicas: 2"))
			default:
				s = deploy(outer, s, chain(outer, graph, memory()+", layers: 4, stages: 2", "labels: gpu", memory(), "labels: gpu"))
			}
			s = settle(outer, s, sagas)
			for i, name := range names {
				require.LessOrEqual(t, promisedOn(s, name), int64(6+3*i)<<30, name)
			}
		}
	})
}

// promisedOn adds up the nodes that a worker has been told to run, each at its largest.
func promisedOn(s *State, worker string) (total int64) {
	for _, graph := range s.Instances {
		largest := make(map[string]int64)
		for _, i := range graph.Generations() {
			for _, stage := range i.Stages {
				if i.Placed() && slices.Contains(stage.Workers, worker) {
					largest[stage.Nodes[0]] = max(largest[stage.Nodes[0]], stage.bytes())
				}
			}
		}
		total += largest["p"] + largest["q"]
	}
	return total
}

func TestAWorkerThatIsAwayKeepsItsPromisesInASharedMemory(t *testing.T) {
	s, shared := offering(t, new(State), "a@1=0", "b@1=0"), Profile{OfferedBytes: 10 << 30, MemoryID: "m"}
	s = apply(t, s, ProfileUpdated{"a", shared}, ProfileUpdated{"b", shared})
	leave := func(s *State) *State { return settle(t, apply(t, s, WorkerStateChanged{"a", "a", Left}), new(Sagas)) }
	named := deploy(t, deploy(t, s, chain(t, "g", "memory: 8G", "workers: a", "", "workers: a")), sized(t, "h", 4, 4))
	require.Contains(t, waits(leave(named), "h"), "it is 6.0 GiB short")

	byLabels := deploy(t, s, chain(t, "g", "memory: 8G", "labels: gpu", "", "workers: b"))
	require.Equal(t, "a", placed(byLabels, "g"))
	require.Equal(t, "b", placed(leave(byLabels), "g"), "a node that moves does not stand in its own way")
}
