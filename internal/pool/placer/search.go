package placer

import (
	"cmp"
	"slices"
)

const (
	// budget is how many choices a search may weigh, once it has a first solution.
	budget = 200_000
	// maxNeighbours bounds the workers whose distance counts for one place.
	maxNeighbours = 32
)

// cost has a figure for each criterion.
type cost [Tied]int64

func (c cost) compare(other cost) int { return slices.Compare(c[:], other[:]) }

func (c cost) plus(other cost) cost {
	for i := range c {
		c[i] += other[i]
	}
	return c
}

// slot is a place of a stage.
type slot struct{ stage, place int }

// strategy is the order in which a search tries the choices. That decides what it finds within its budget.
type strategy int

const (
	preferred strategy = iota // the cheapest worker first
	packed                    // the largest node first, on the fullest worker that has room
)

// search is a depth-first search that leaves a branch once it costs as much as the best solution.
type search struct {
	ledger
	strategy strategy
	slots    []slot
	splits   [][]int // the stages of each entry that has layers
	budget   int

	workers [][]int        // by stage and place
	inEntry map[int][]bool // by entry and worker: it has a place there
	loads   []Worker       // with the stages that have been chosen

	best     Solution
	bestCost cost
}

func newSearch(p *Problem) *search {
	s := &search{ledger: newLedger(p), inEntry: make(map[int][]bool), loads: slices.Clone(p.Workers)}
	for i, stage := range p.Stages {
		s.workers = append(s.workers, slices.Repeat([]int{None}, len(stage.Places)))
		for place := range stage.Places {
			s.slots = append(s.slots, slot{i, place})
		}
		if s.inEntry[stage.Entry] == nil {
			s.inEntry[stage.Entry] = make([]bool, len(p.Workers))
			if stage.Layers > 0 {
				s.splits = append(s.splits, p.stagesOf(stage.Entry))
			}
		}
	}
	return s
}

func (p *Problem) stagesOf(entry int) (stages []int) {
	for i, stage := range p.Stages {
		if stage.Entry == entry {
			stages = append(stages, i)
		}
	}
	return stages
}

// bytes is what a stage needs on a worker, or if it has layers, what each of those needs.
func (s *Stage) bytes() (bytes int64) {
	for _, n := range s.Nodes {
		bytes += n.Bytes
	}
	return bytes
}

func (s *search) run(how strategy) {
	s.strategy = how
	s.budget = budget
	slices.SortStableFunc(s.slots, func(a, b slot) int { return slices.Compare(s.urgency(a), s.urgency(b)) })
	s.fill(0, cost{}, true)
}

// urgency orders the slots. Those with the least to choose from choose first.
func (s *search) urgency(at slot) []int64 {
	stage := &s.Stages[at.stage]
	place := stage.Places[at.place]
	choices := int64(len(place.Candidates))
	switch {
	case choices == 1 || place.Kept != None:
		return []int64{0, choices}
	case s.strategy == preferred:
		return []int64{1, choices}
	case stage.Layers == 0:
		return []int64{1, -stage.bytes(), choices}
	}
	return []int64{2, -stage.bytes(), choices}
}

// option is a worker for a slot.
type option struct {
	worker int
	cost   cost
	rank   int64 // what the strategy puts before all criteria but the first two
}

// fill gives workers to the slots from depth on. The first branch is followed to its end whatever the budget.
func (s *search) fill(depth int, sum cost, first bool) {
	if depth == len(s.slots) {
		s.finish(sum)
		return
	}
	at := s.slots[depth]
	for _, o := range s.options(at) {
		next := sum.plus(o.cost)
		if !first && s.budget <= 0 {
			return
		} else if !s.improves(next) {
			continue
		}
		mark := s.mark()
		s.choose(at, o.worker, 1)
		s.fill(depth+1, next, first)
		s.vacate(at)
		s.undo(mark)
		first = false
	}
}

func (s *search) improves(c cost) bool { return s.best.Workers == nil || c.compare(s.bestCost) < 0 }

// record keeps the present choice if it is the best so far.
func (s *search) record(sum cost, layers []int) {
	sum[Short] = s.short
	if !s.improves(sum) {
		return
	}
	s.bestCost = sum
	s.best = Solution{Workers: [][]int{}, Layers: slices.Clone(layers), Used: slices.Clone(s.used), Short: s.short}
	for _, workers := range s.workers {
		s.best.Workers = append(s.best.Workers, slices.Clone(workers))
	}
}

// options lists the workers that a slot can have, in the order in which to try them.
func (s *search) options(at slot) []option {
	stage := &s.Stages[at.stage]
	candidates, neighbours := stage.Places[at.place].Candidates, s.neighbours(at)
	options := make([]option, 0, len(candidates))
	evenShare := stage.Layers / s.parts(stage)
	for _, w := range candidates {
		if s.inEntry[stage.Entry][w] {
			continue
		}
		o := option{worker: w, cost: s.cost(at, w, 1, neighbours)}
		switch {
		case s.strategy == preferred:
			o.rank = s.shortfall(w, stage.Nodes, evenShare)
		case stage.Layers == 0:
			o.rank = s.left(w)
		default:
			o.rank = -s.left(w)
		}
		options = append(options, o)
	}
	s.budget -= len(candidates)
	slices.SortFunc(options, func(a, b option) int {
		first := slices.Compare(a.cost[:Unsized], b.cost[:Unsized])
		return cmp.Or(first, cmp.Compare(a.rank, b.rank), a.cost.compare(b.cost), a.worker-b.worker)
	})
	return options
}

// parts counts the stages of a stage's entry.
func (s *search) parts(stage *Stage) int {
	for _, stages := range s.splits {
		if s.Stages[stages[0]].Entry == stage.Entry {
			return len(stages)
		}
	}
	return 1
}

// neighbours lists the workers, of those chosen so far, that a slot exchanges tensors with.
// The other ranks of its replica are among them.
func (s *search) neighbours(at slot) (workers []int) {
	add := func(chosen []int) {
		for _, w := range chosen {
			if w != None && len(workers) < maxNeighbours {
				workers = append(workers, w)
			}
		}
	}
	stage := &s.Stages[at.stage]
	leader := at.place - at.place%stage.Group
	add(s.workers[at.stage][leader : leader+stage.Group])
	for _, other := range stage.Neighbours {
		add(s.workers[other])
	}
	return workers
}

// cost returns what giving a worker to an empty slot adds to the cost of the present choice.
func (s *search) cost(at slot, worker, layers int, neighbours []int) (c cost) {
	stage, load := &s.Stages[at.stage], s.loads[worker]
	c[Short] = s.shortfall(worker, stage.Nodes, layers)
	if kept := stage.Places[at.place].Kept; kept != None && kept != worker {
		c[Moved] = 1
	}
	c[Unsized] = int64(load.Unsized)
	if stage.bytes() > 0 {
		c[Loaded] = int64(load.Sized)
	} else {
		c[Unsized] += int64(load.Sized)
	}
	for _, other := range neighbours {
		if host := s.Workers[other].Host; host != load.Host {
			c[Crossing]++
			c[Slow] += int64(s.Link(load.Host, host))
		}
	}
	return c
}

func (s *search) choose(at slot, worker, layers int) {
	stage := &s.Stages[at.stage]
	s.workers[at.stage][at.place] = worker
	s.inEntry[stage.Entry][worker] = true
	s.addLoad(stage, worker, 1)
	s.take(worker, stage.Nodes, layers)
}

// vacate empties a slot. Its memory stays taken until undo.
func (s *search) vacate(at slot) {
	stage, worker := &s.Stages[at.stage], s.workers[at.stage][at.place]
	s.workers[at.stage][at.place] = None
	s.inEntry[stage.Entry][worker] = false
	s.addLoad(stage, worker, -1)
}

func (s *search) addLoad(stage *Stage, worker, count int) {
	if stage.bytes() > 0 {
		s.loads[worker].Sized += count
	} else {
		s.loads[worker].Unsized += count
	}
}
