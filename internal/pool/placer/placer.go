// Package placer chooses workers for the stages of a graph, and shares a model's layers among them.
// It does no IO, and the same problem always has the same solution.
//
// Finding the best choice is a packing problem, so the search is bounded. It is complete for small
// problems, and for large ones it improves on a greedy choice for as long as its budget lasts.
package placer

import "time"

// Problem refers to workers, hosts, memories, stages and nodes by their numbers.
type Problem struct {
	Workers []Worker // in the order that breaks ties
	// Free has the bytes of each memory that are promised to nobody. Several workers may share a memory.
	Free []int64
	// Held has the bytes that the graph's nodes are promised already, by an instance that it replaces.
	Held map[Holding]int64
	// Link returns how long a pass takes between two different hosts.
	Link   func(a, b int) time.Duration
	Stages []Stage
}

// Worker is where a stage may run.
type Worker struct {
	Host, Memory int
	// Sized and Unsized count the stages of other graphs there that state their memory, and that do not.
	Sized, Unsized int
}

// Holding is a node on a worker. One runner serves it in every walk and instance, so its memory counts once.
type Holding struct{ Worker, Node int }

// Stage asks for one worker in each of its places.
type Stage struct {
	// Entry is the same for the stages that share a model's layers. No worker has two places in an entry.
	Entry      int
	Layers     int // of the whole entry, or zero
	KeptLayers int // that it had before, or zero
	Nodes      []Node
	Group      int   // the places of one replica
	Neighbours []int // the stages that it gives tensors to, or gets them from
	Places     []Place
}

// Node needs Bytes on each of its stage's workers, or if the stage has layers, that much for each layer.
type Node struct {
	ID    int
	Bytes int64
}

// Place is one rank of one replica. It needs at least as many Candidates as its entry
// has places, or else one that no other place of the entry has.
type Place struct {
	Candidates []int
	Kept       int // the worker that had it before, or None
}

// None is no worker.
const None = -1

// Solution is the best choice that was found. It fits if Short is zero.
type Solution struct {
	Workers [][]int // by stage and place
	Layers  []int   // by stage: how many it has, or zero
	Used    []int64 // by memory: the bytes that the choice adds to what is promised
	Short   int64   // the bytes by which those exceed what is free
}

// Criterion is a way in which one choice is worse than another. An earlier one outweighs all later ones.
type Criterion int

// The criteria.
const (
	Short    Criterion = iota // bytes that are not free
	Moved                     // places that lose the worker that they had
	Unsized                   // pairs of stages on one worker, of which one or both state no memory
	Crossing                  // pairs of neighbours on different hosts
	Slow                      // the time that passes take between those
	Loaded                    // pairs of stages on one worker that both state their memory
	Tied                      // none of these
)

// Solve returns the choice that is best by the criteria.
func Solve(p *Problem) Solution {
	s := newSearch(p)
	s.run(preferred)
	if s.best.Short > 0 {
		s.run(packed)
	}
	return s.best
}

// Rivals says why each place of a solution did not go to its other candidates. It
// lists them by stage, by place, and by the first criterion in which they are worse.
func Rivals(p *Problem, solution Solution) [][]map[Criterion][]int {
	s := newSearch(p)
	for _, at := range s.slots {
		s.choose(at, solution.Workers[at.stage][at.place], max(solution.Layers[at.stage], 1))
	}
	rivals := make([][]map[Criterion][]int, len(p.Stages))
	for _, at := range s.slots {
		rivals[at.stage] = append(rivals[at.stage], s.rivals(at, max(solution.Layers[at.stage], 1)))
	}
	return rivals
}

func (s *search) rivals(at slot, layers int) map[Criterion][]int {
	chosen := s.workers[at.stage][at.place]
	s.vacate(at)
	neighbours := s.neighbours(at)
	own := s.cost(at, chosen, layers, neighbours)
	rivals := make(map[Criterion][]int)
	for _, w := range s.Stages[at.stage].Places[at.place].Candidates {
		if w == chosen || s.inEntry[s.Stages[at.stage].Entry][w] {
			continue
		}
		other := s.cost(at, w, layers, neighbours)
		if s.Workers[w].Memory == s.Workers[chosen].Memory {
			other[Short] = own[Short] // the place's bytes are counted there already
		}
		worse := Short
		for worse < Tied && other[worse] <= own[worse] {
			worse++
		}
		rivals[worse] = append(rivals[worse], w)
	}
	s.choose(at, chosen, layers)
	return rivals
}
