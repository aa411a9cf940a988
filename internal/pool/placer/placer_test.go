package placer

import (
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func link(a, b int) time.Duration { return time.Duration(1 + a*b) }

func upTo(n int) (all []int) {
	for i := range n {
		all = append(all, i)
	}
	return all
}

// problems draws graphs of at most the given places, on workers that may share hosts and memories.
func problems(maxWorkers, maxPlaces int) *rapid.Generator[*Problem] {
	return rapid.Custom(func(t *rapid.T) *Problem {
		between := func(least, most int) int { return rapid.IntRange(least, most).Draw(t, "") }
		p := &Problem{Link: link, Held: make(map[Holding]int64)}
		workers := between(2, maxWorkers)
		for w := range workers {
			p.Workers = append(p.Workers, Worker{Host: between(0, 2), Memory: w - between(0, w), Sized: between(0, 1), Unsized: between(0, 1)})
			p.Free = append(p.Free, int64(between(0, 24)))
			p.Held[Holding{w, between(0, 3)}] = int64(between(0, 6))
		}
		for entry, left := 0, between(1, maxPlaces); left > 0; entry++ {
			parts := between(1, min(left, workers))
			size := between(1, min(left, workers)/parts)
			left -= parts * size
			stage := Stage{Entry: entry, Group: rapid.SampledFrom([]int{1, size}).Draw(t, "")}
			stage.Nodes = []Node{{between(0, 3), int64(between(0, 12))}, {4 + entry, int64(between(0, 1))}}
			if parts > 1 || between(0, 3) == 0 {
				stage.Layers = parts + between(0, 4)
				stage.Nodes[0].Bytes /= 3
			}
			candidates := rapid.Permutation(upTo(workers)).Draw(t, "")[:workers-between(0, workers-parts*size)]
			for range parts {
				stage.Places, stage.Neighbours = nil, nil
				stage.KeptLayers = between(0, 3)
				for range size {
					stage.Places = append(stage.Places, Place{candidates, between(None, workers-1)})
				}
				if i := len(p.Stages); i > 0 {
					other := between(0, i-1)
					stage.Neighbours = []int{other}
					p.Stages[other].Neighbours = append(p.Stages[other].Neighbours, i)
				}
				p.Stages = append(p.Stages, stage)
			}
		}
		return p
	})
}

// costOf weighs a whole choice from the definitions of the criteria, and returns the bytes that it adds to each memory.
func costOf(p *Problem, workers [][]int, layers []int) (c cost, used []int64) {
	held, loads := maps.Clone(p.Held), slices.Clone(p.Workers)
	apart := func(a, b int) {
		if a, b := p.Workers[a].Host, p.Workers[b].Host; a != b {
			c[Crossing]++
			c[Slow] += int64(p.Link(a, b))
		}
	}
	for i, stage := range p.Stages {
		for place, w := range workers[i] {
			for _, n := range stage.Nodes {
				held[Holding{w, n.ID}] = max(held[Holding{w, n.ID}], n.Bytes*int64(max(layers[i], 1)))
			}
			if !slices.Contains([]int{None, w}, stage.Places[place].Kept) {
				c[Moved]++
			}
			if stage.bytes() == 0 {
				c[Unsized] += int64(loads[w].Sized + loads[w].Unsized)
				loads[w].Unsized++
			} else {
				c[Unsized] += int64(loads[w].Unsized)
				c[Loaded] += int64(loads[w].Sized)
				loads[w].Sized++
			}
			for _, rank := range workers[i][place-place%stage.Group : place] {
				apart(w, rank)
			}
			for _, other := range stage.Neighbours {
				for _, neighbour := range workers[other] {
					if other < i {
						apart(w, neighbour)
					}
				}
			}
		}
	}
	used = make([]int64, len(p.Free))
	for h, bytes := range held {
		used[p.Workers[h.Worker].Memory] += bytes - p.Held[h]
	}
	for memory, bytes := range used {
		c[Short] += max(bytes-p.Free[memory], 0)
	}
	return c, used
}

// allowed reports whether each entry has different workers, and all its layers.
func allowed(p *Problem, workers [][]int, layers []int) bool {
	for i, stage := range p.Stages {
		var taken []int
		total := 0
		for _, part := range p.stagesOf(stage.Entry) {
			taken = append(taken, workers[part]...)
			total += layers[part]
		}
		slices.Sort(taken)
		if len(taken) != len(slices.Compact(taken)) || total != stage.Layers || layers[i] < min(stage.Layers, 1) {
			return false
		}
	}
	return true
}

// leastCost tries every choice.
func leastCost(p *Problem) cost {
	least := cost{math.MaxInt64}
	workers, layers := make([][]int, len(p.Stages)), make([]int, len(p.Stages))
	var try func(stage, given int)
	try = func(i, given int) {
		if i == len(p.Stages) {
			if allowed(p, workers, layers) {
				c, _ := costOf(p, workers, layers)
				least = slices.MinFunc([]cost{least, c}, cost.compare)
			}
			return
		}
		stage := p.Stages[i]
		switch place := len(workers[i]); {
		case place < len(stage.Places):
			for _, w := range stage.Places[place].Candidates {
				workers[i] = append(workers[i], w)
				try(i, given)
				workers[i] = workers[i][:place]
			}
		case i+1 == len(p.Stages) || p.Stages[i+1].Entry != stage.Entry:
			layers[i] = stage.Layers - given
			try(i+1, 0)
		default:
			for layers[i] = 1; given+layers[i] < stage.Layers; layers[i]++ {
				try(i+1, given+layers[i])
			}
		}
	}
	try(0, 0)
	return least
}

func TestASolutionNeverOvercommitsAndIsAlwaysTheSame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := problems(8, 7).Draw(t, "problem")
		s := Solve(p)
		require.True(t, allowed(p, s.Workers, s.Layers))
		for i, stage := range p.Stages {
			require.Subset(t, stage.Places[0].Candidates, s.Workers[i])
		}
		c, used := costOf(p, s.Workers, s.Layers)
		require.Equal(t, []any{c[Short], used}, []any{s.Short, s.Used})
		require.Equal(t, s, Solve(p))
	})
}

func TestASmallProblemGetsTheBestChoice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 5 {
			p := problems(4, 5).Draw(t, "problem")
			s := Solve(p)
			c, _ := costOf(p, s.Workers, s.Layers)
			require.Equal(t, leastCost(p), c)
		}
	})
}

// pipeline is a model that is split over some stages, in a pool whose workers each have a host and a memory.
func pipeline(stages, layers int, bytes int64, free ...int64) *Problem {
	p := &Problem{Link: link, Free: free}
	for w := range free {
		p.Workers = append(p.Workers, Worker{Host: w, Memory: w})
	}
	for range stages {
		p.Stages = append(p.Stages, Stage{Layers: layers, Nodes: []Node{{0, bytes}}, Group: 1, Places: []Place{{upTo(len(free)), None}}})
	}
	return p
}

func TestLayersAreInProportionToMemory(t *testing.T) {
	require.Equal(t, []int{5, 10, 15}, Solve(pipeline(3, 30, 0, 100, 200, 300)).Layers)
	require.Equal(t, []int{1, 1, 28}, Solve(pipeline(3, 30, 0, 1, 1, 1000)).Layers)
	rapid.Check(t, func(t *rapid.T) {
		free := rapid.SliceOfN(rapid.Int64Range(1000, 4000), 3, 3).Draw(t, "free")
		layers := rapid.IntRange(12, 100).Draw(t, "layers")
		s := Solve(pipeline(3, layers, 1, free...))
		for i, count := range s.Layers {
			require.InDelta(t, float64(layers)*float64(free[s.Workers[i][0]])/float64(free[0]+free[1]+free[2]), count, 1)
		}
	})
}

func TestALargePoolsOnlyFitIsFound(t *testing.T) {
	free := slices.Repeat([]int64{10}, 300)
	copy(free[292:], []int64{40, 40, 40, 40, 160, 160, 160, 160})
	require.Zero(t, Solve(pipeline(8, 80, 10, free...)).Short)

	// Taken in the order of the file, the small nodes would leave no worker for a large one.
	p := pipeline(100, 0, 0, slices.Repeat([]int64{10}, 36)...)
	for i := range p.Stages {
		p.Stages[i].Entry = i
		p.Stages[i].Nodes = []Node{{i, 2 + int64(i/75)*5}}
	}
	require.Zero(t, Solve(p).Short)
}

func TestTwoModelsOnOneWorkerMayFitOnlyOutOfProportion(t *testing.T) {
	p := pipeline(4, 4, 1, 3, 4, 1)
	for i, worker := range []int{0, 1, 1, 2} {
		p.Stages[i].Entry = i / 2
		p.Stages[i].Nodes = []Node{{i / 2, 1}}
		p.Stages[i].Places = []Place{{[]int{worker}, None}}
	}
	require.Equal(t, []int{3, 1, 3, 1}, Solve(p).Layers)
}
